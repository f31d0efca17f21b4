"""`torch.sort` and `torch.argsort`."""
