"""Operators, one file a family. Import each from its file, so that a warm start loads none."""
