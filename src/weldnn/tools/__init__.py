"""Checking, benchmarking and drawing a model. The command line only presents their results."""
