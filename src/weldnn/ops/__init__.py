"""Operators, one file a family. Import each from its file, so that a model loads only those that it has."""
