import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from transformers import GenerationMixin

from dsl_kernels.cli.compare import timing, watching
from dsl_kernels.cli.compare.messages import Plan
from dsl_kernels.fusion.models import Fuser


class Enough(BaseException):
    """Takes the place of the end of a side's process."""


@pytest.fixture
def watch(monkeypatch):
    """`watch(script, **plan)` runs a function as a side would, and gives its `Timer`."""
    for owner, name in (
        (torch.optim.Optimizer, "__init__"),
        (torch.autograd, "backward"),
        (nn.Module, "compile"),
        (nn.Module, "_compiled_call_impl"),
        (GenerationMixin, "generate"),
        (Fuser, "examine"),
        (torch.autograd.profiler.profile, "__init__"),
        *(
            (x, "reset_peak_memory_stats")
            for x in (torch.cuda, torch.cuda.memory, torch.accelerator)
        ),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    for when in "pre", "post":
        name = f"_global_optimizer_{when}_hooks"
        monkeypatch.setattr(sys.modules["torch.optim.optimizer"], name, OrderedDict())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def stop():
        raise Enough

    def run(script, **plan):
        timer = timing.Timer(Plan(job=None, **{"steps": 4, **plan}), stop)
        watching.Watcher(timer).install()
        try:
            script()
        except Enough:
            timer.was_stopped = True
        else:
            timer.was_stopped = False
        return timer

    yield run
    torch.set_num_threads(threads)
