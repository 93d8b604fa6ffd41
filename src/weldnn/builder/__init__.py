"""Networks put together in Python, layer by layer."""
