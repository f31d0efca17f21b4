"""Times ops beside stock PyTorch and the hardware's floor."""

from dsl_kernels.bench.case import Case

__all__ = ["Case"]
