"""The CuTe code that FlexAttention adds to attention's kernels."""
