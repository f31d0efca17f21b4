"""`torch.index_add` and the backward of `torch.nn.functional.embedding`."""
