"""What an op writes its benchmarks and tuning trials with. `dsl_kernels.bench` runs them."""

from dsl_kernels.cases.case import Case
from dsl_kernels.cases.trials import Trials, log_uniform

__all__ = ["Case", "Trials", "log_uniform"]
