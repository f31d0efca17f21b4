"""Top-k's CuTe kernels, in three families: `team`, `block` and `large`. See docs/topk.md."""
