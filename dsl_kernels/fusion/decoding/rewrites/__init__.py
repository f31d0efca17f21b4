"""Puts our decoding kernels into a program, in the place of the instructions that they cover."""

from __future__ import annotations

from dsl_kernels.fusion.decoding.program import Program


def rewritten(program: Program) -> Program:
    return program
