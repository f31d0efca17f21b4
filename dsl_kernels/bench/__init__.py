"""Times ops beside stock PyTorch and the hardware's floor."""

from dsl_kernels.cases import Case, Trials, log_uniform

__all__ = ["Case", "Trials", "log_uniform"]
