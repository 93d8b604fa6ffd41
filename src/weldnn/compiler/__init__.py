"""From a model to a compiled module. The runtime imports this only to compile."""
