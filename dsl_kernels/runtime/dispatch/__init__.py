"""Intercepts a call, and chooses between one of our kernels and stock PyTorch."""
