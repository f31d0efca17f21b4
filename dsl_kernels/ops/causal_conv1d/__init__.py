"""Causal depthwise convolution, and its update. Only compile workers import `kernels`."""
