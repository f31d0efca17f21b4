"""`torch.mm` and `torch.addmm`, where a size is not a multiple of 8."""
