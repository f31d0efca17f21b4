"""What a job is, and the sides that it runs on. Nothing here imports dsl-kernels for stock."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOY = DEVICE.type == "cpu"
"""With no GPU the models shrink, and stock PyTorch serves every call."""

STOCK, ENABLED, FUSED = "stock", "enabled", "fused"
BY_HAND = "by_hand_quack", "by_hand_liger"
"""These two rewrite a model for FlashAttention-4 and Liger's layers, and differ in their loss."""

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class Job:
    title: str
    run: Callable[[], Any]
    """Does one step, batch or request."""
    error: Callable[[], float] | None = None
    """Runs the model once more, and says how far it is from the same model in float32.

    Two correct bfloat16 runs round differently, so a side's error is compared with stock's error,
    and its output is not compared with stock's output.
    """


def prepared(model: Model, side: str) -> Model:
    """All that a user does for `fuse`. `measure.py` has already called `enable()`."""
    if side == FUSED:
        import dsl_kernels

        dsl_kernels.fuse(model)
    return model


def routing_off() -> contextlib.AbstractContextManager[Any]:
    package = sys.modules.get("dsl_kernels")
    return package.cutedsl.disabled() if package else contextlib.nullcontext()


def in_float32(model: Model) -> Model:
    return copy.deepcopy(model).float()


def relative_errors(rows: Tensor, exact: Tensor) -> Tensor:
    return (rows - exact).norm(dim=-1) / exact.norm(dim=-1)


def inference(
    title: str,
    model: torch.nn.Module,
    side: str,
    encode: Callable[[Any], Tensor],
    used: Any = ...,
    **compiling: Any,
) -> Job:
    """`encode(model)` gives a vector for each token, and `used` picks those that are not padding.

    With options for `torch.compile`, the model is compiled.
    """
    model = prepared(model.eval(), side)
    running = torch.compile(model, **compiling) if compiling else model

    @torch.no_grad()
    def run() -> Tensor:
        return encode(running)

    @torch.no_grad()
    def error() -> float:
        with routing_off():
            exact = encode(in_float32(model))
        return relative_errors(run(), exact)[used].max().item()

    return Job(title, run, error)


def training(
    title: str, model: torch.nn.Module, side: str, batch: dict[str, Any], **compiling: Any
) -> Job:
    """A step with AdamW. The error is that of the gradient of the first layer's first weight."""
    model = prepared(model, side)
    running = torch.compile(model, **compiling) if compiling else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Tensor:
        loss = running(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def gradient(called: Any, owner: torch.nn.Module) -> Tensor:
        weight = next(each for name, each in owner.named_parameters() if ".0." in name)
        called(**batch).loss.backward()
        found = weight.grad
        owner.zero_grad()
        return found.flatten()

    def error() -> float:
        """Dropout is left out, since each side draws other numbers."""
        for each in model.modules():
            if isinstance(each, torch.nn.Dropout):
                each.p = 0.0
        ours, reference = gradient(running, model), in_float32(model)
        with routing_off():
            return relative_errors(ours, gradient(reference, reference)).item()

    return Job(title, step, None if side in BY_HAND else error)
