"""`torch.cumsum`."""
