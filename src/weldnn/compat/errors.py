"""Errors for where another engine raises one of Python's own."""

from weldnn.errors import WeldError


class ArgumentError(WeldError, ValueError):
    """For a bad file, tensor number, type or shape."""


class RunError(WeldError, RuntimeError):
    """For a model that cannot be prepared or run, and for a buffer that does not fit."""
