"""RMS norm with a SiLU gate before or after it. Only compile workers import `kernels`."""
