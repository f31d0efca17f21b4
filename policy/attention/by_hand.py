"""Whether attention that a model spells out in small ops is large enough to give to the kernels."""

from __future__ import annotations

from dsl_kernels.policy.spec import Decline

LEAST_ELEMENTS = 1 << 25
"""The small ops move about 16 bytes for each, so under this they keep the GPU busy for less time
than the kernels' way through Python takes."""

_LEAST_HEAD, _MOST_REPEATED = 16, 256

TOO_SMALL = Decline("attention by hand has too few scores to gain from a kernel")


def is_worth_it(heads: int, q_len: int, kv_len: int, repeated_size: int) -> bool:
    """`heads` are those of the whole batch. `repeated_size` is 0 if no key is repeated."""
    return heads * kv_len * (q_len + repeated_size) >= LEAST_ELEMENTS


def may_be_worth_it(elements: int, length: int) -> bool:
    """Given only the elements of q or k, and a bound on the queries."""
    return elements * max(length, _MOST_REPEATED) // _LEAST_HEAD >= LEAST_ELEMENTS
