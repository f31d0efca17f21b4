"""The attention kernels. Only compile workers import these."""
