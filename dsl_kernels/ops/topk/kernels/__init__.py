"""Top-k's CuTe kernels. docs/topk.md explains the two families."""
