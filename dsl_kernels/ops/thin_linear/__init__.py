"""Linear layers on a few rows, as in decoding. Only compile workers import `kernels`."""
