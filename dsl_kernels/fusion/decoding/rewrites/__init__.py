"""Puts our decoding kernels into a program, in the place of the instructions that they cover.

A dense layer becomes five launches: the norm with q, k and v; attention; the output with the
residual; the norm with the gated pair; and the last product with the residual.
"""

from __future__ import annotations

import torch

from dsl_kernels.fusion.decoding.program import Program
from dsl_kernels.fusion.decoding.rewrites import attention, products, recurrences
from dsl_kernels.fusion.decoding.rewrites.flow import Flow


def rewritten(program: Program, device: torch.device) -> Program:
    for rewrite in attention.rewrite, recurrences.rewrite, products.rewrite:
        rewrite(flow := Flow(program, device))
        program = flow.edited()
    return program
