"""The gated delta rule, a linear attention. Only compile workers import `kernels`."""
