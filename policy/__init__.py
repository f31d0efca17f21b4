"""Which kernel serves a call, or why none does. Pure functions over plain data."""

from dsl_kernels.policy.spec import Decline, Spec

__all__ = ["Decline", "Spec"]
