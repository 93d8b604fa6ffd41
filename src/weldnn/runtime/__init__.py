"""Loading, caching and running compiled models."""
