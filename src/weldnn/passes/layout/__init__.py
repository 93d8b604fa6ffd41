"""Puts images in the channels-last layout, with as few transposes as possible."""
