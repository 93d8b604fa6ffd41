"""The devices that run a graph."""
