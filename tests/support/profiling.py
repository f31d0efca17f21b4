"""Asks the profiler what ran, which is the one witness that the library cannot influence."""

import torch
from torch.profiler import ProfilerActivity, profile


def kernel_names(function):
    """The CUDA kernels that `function()` launches."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    on_device = torch.autograd.DeviceType.CUDA
    return [event.name for event in profiler.events() if event.device_type == on_device]
