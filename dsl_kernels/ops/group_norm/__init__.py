"""Group norm. Only compile workers import `kernels` and `channels_last_kernels`."""
