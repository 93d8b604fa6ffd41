"""Rewrites into fewer, cheaper operators, and into the forms that have tuned schedules."""
