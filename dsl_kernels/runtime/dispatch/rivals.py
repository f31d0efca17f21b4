"""Finds the kernels that other libraries have put in the dispatcher, which ours must not bypass."""

from __future__ import annotations

import re
import sys
from collections.abc import Hashable
from pathlib import Path

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.op import Op

_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?(?: \(inactive\))?: registered at (.+?):\d+ ::", re.M)
_TORCH = Path(torch.__file__).parent
_OURS_AND_PYTORCHS = f"{Path(__file__).parents[1]}/", f"{_TORCH}/_native/", f"{_TORCH}/nn/"
_PYTORCH_IN_CPP = "/aten/src/ATen/", "/torch/csrc/"


def state() -> Hashable:
    """What changes whenever a kernel may have been registered. Asking `of` is too slow for that."""
    return len(compat.python_kernels), len(torch.ops.loaded_libraries), len(sys.modules)


def of(op: Op) -> Decline | None:
    """Why the op's hooks must leave every call alone, or None."""
    backend = op.device.upper()
    keys = {backend, "BackendSelect", f"Autograd{backend}", "Autograd", "CompositeImplicitAutograd"}
    for overload in *op.overrides, *op.bypasses:
        for key, file in _KERNEL.findall(compat.dispatch_table(overload.removesuffix(".default"))):
            is_known = file.startswith(_OURS_AND_PYTORCHS) or any(map(file.count, _PYTORCH_IN_CPP))
            if key in keys and not is_known:
                return Decline(f"another library has overridden {overload}")
    return None
