"""Helpers for every launch: placeholder arguments, kernel names and PDL.

With programmatic dependent launch (PDL), a kernel may start before the previous kernel in its
stream has ended. A kernel's `early` flag says whether it is launched that way.
"""

from typing import Any, get_type_hints

from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.policy.sizes import Wide

WITHIN_64_REGISTERS = {"max_number_threads": (1024, 1, 1), "min_blocks_per_mp": 1}
"""Launch options for a kernel whose block size is chosen at run time.

They allow up to 1024 threads per block, which limits each thread to 64 registers.
"""

_SCALARS = {int: Int32, Wide: Int64, float: Float32}


def placeholder(kind: Any, **given: Any) -> Any:
    """The compile-time placeholder for an `int`, a `Wide`, a `float`, or a named tuple of them.

    `given` supplies placeholders for the fields whose type annotations are not enough to build one.
    """
    if kind in _SCALARS:
        return _SCALARS[kind](0)
    fields = get_type_hints(kind, include_extras=True)
    return kind(**{name: given.get(name) or placeholder(each) for name, each in fields.items()})


def unsigned_placeholder(example: Any) -> Any:
    """Like `placeholder`, but copies the structure of an example of nested tuples.

    This serves tuples whose types do not give their lengths. Every number becomes a Uint32.
    """
    if isinstance(example, int):
        return Uint32(0)
    fields = map(unsigned_placeholder, example)
    return type(example)(*fields) if hasattr(example, "_fields") else tuple(fields)


def name_kernel(kernel: Any, *parts: object) -> None:
    """Names the kernel for profilers: `dsl_kernels` and the parts, joined by underscores."""
    name = "_".join(map(str, ("dsl_kernels", *parts)))
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def can_start_early(arch: str) -> bool:
    """Whether the arch supports PDL (`use_pdl`), which needs sm_90 or later."""
    return not arch.startswith("sm_8")


def await_previous_kernel(started_early: bool = True) -> None:
    """Must come before any access to global memory in a kernel launched with `use_pdl`."""
    if started_early:
        cute.arch.griddepcontrol_wait()


def follow_previous_kernel(started_early: bool = True) -> None:
    """For a kernel in a PDL chain: waits for the previous kernel, then lets the next one start."""
    await_previous_kernel(started_early)
    release_next_kernel(started_early)


def release_next_kernel(starts_early: bool = True) -> None:
    if starts_early:
        cute.arch.griddepcontrol_launch_dependents()
