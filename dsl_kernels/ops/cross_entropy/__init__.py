"""Cross-entropy with class indices. Only compile workers import `kernels`."""
