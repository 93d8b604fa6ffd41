"""Finds attention where exporters write it out, or writes it out for a backend without a kernel for it."""
