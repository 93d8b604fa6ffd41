"""The kernel writer and the languages it renders."""
