"""Schedules for attention. None stores the scores of more than a block of keys."""
