"""The strided copy: `binding` is the torch side, and only compile workers import `kernels`."""
