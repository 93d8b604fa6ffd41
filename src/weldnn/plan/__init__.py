"""Placement on backends, fusion groups and the memory plan."""
