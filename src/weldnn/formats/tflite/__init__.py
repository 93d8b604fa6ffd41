"""The TFLite reader. It starts in `reader.py`, or in `description.py` if no graph is wanted."""
