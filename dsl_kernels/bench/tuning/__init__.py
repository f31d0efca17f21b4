"""What `dsl-kernels tune` does: choose calls, measure them, and fit a profile's rules to that."""
