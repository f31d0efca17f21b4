"""Softmax, log-softmax and log-sum-exp. Only compile workers import `kernels`."""
