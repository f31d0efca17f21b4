"""All that a decoder's attention does for one new token. Only compile workers import `kernels`."""
