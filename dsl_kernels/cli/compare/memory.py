"""The most memory that the script has taken."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

import torch

_peaks = Counter[int]()


def note_peaks() -> None:
    """It must be called before the script resets PyTorch's own record."""
    for gpu in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        _peaks[gpu] = max(_peaks[gpu], torch.cuda.max_memory_allocated(gpu))


def fullest_gpu() -> int | None:
    """The current device would not do, since it may be one that the script never uses."""
    note_peaks()
    return next((gpu for gpu, peak in _peaks.most_common(1) if peak), None)


def peak_bytes() -> int:
    """The most that tensors took on any one GPU, or with no GPU, the most that the process took."""
    if (gpu := fullest_gpu()) is not None:
        return _peaks[gpu]
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
