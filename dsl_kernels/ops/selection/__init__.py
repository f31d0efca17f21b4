"""`torch.kthvalue`, `torch.median` and `torch.nanmedian`."""
