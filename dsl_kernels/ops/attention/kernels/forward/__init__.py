"""The forward pass: one family of kernels for long queries, and one for short."""
