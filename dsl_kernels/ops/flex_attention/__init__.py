"""PyTorch's flex_attention, with users' functions compiled into the attention kernels."""
