"""Graph rewrites that run between reading a model and planning its kernels."""
