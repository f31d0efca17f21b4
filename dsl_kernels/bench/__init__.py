"""Times ops beside stock PyTorch and the hardware's floor."""

from dsl_kernels.bench.case import Case
from dsl_kernels.bench.trials import Trials, log_uniform

__all__ = ["Case", "Trials", "log_uniform"]
