"""Readers of model files. File details end here."""
