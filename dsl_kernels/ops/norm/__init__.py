"""Layer norm and RMS norm. Only compile workers import `kernels`."""
