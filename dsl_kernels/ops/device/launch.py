"""What every launch shares: its arguments, its name in a profile, and its early start."""

from typing import Any, get_type_hints

from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.policy.sizes import Wide

WITHIN_64_REGISTERS = {"max_number_threads": (1024, 1, 1), "min_blocks_per_mp": 1}
"""Options of a launch whose block size is chosen at run time."""

_SCALARS = {int: Int32, Wide: Int64, float: Float32}


def placeholder(kind: Any, **given: Any) -> Any:
    """What stands at compile time for an `int`, a `Wide`, a `float`, or a named tuple of such.

    `given` has the placeholders of the fields whose annotations do not tell.
    """
    if kind in _SCALARS:
        return _SCALARS[kind](0)
    fields = get_type_hints(kind, include_extras=True)
    return kind(**{name: given.get(name) or placeholder(each) for name, each in fields.items()})


def unsigned_placeholder(example: Any) -> Any:
    """`placeholder` for a nest of tuples whose lengths no type gives. Every number is a Uint32."""
    if isinstance(example, int):
        return Uint32(0)
    fields = map(unsigned_placeholder, example)
    return type(example)(*fields) if hasattr(example, "_fields") else tuple(fields)


def name_kernel(kernel: Any, *parts: object) -> None:
    """Profiles show the kernel as `dsl_kernels_` and then the parts."""
    name = "_".join(map(str, ("dsl_kernels", *parts)))
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def can_start_early(arch: str) -> bool:
    """Whether `use_pdl` exists: a kernel's blocks may then start before the previous one ends."""
    return not arch.startswith("sm_8")


def await_previous_kernel(started_early: bool = True) -> None:
    """Must come before any access to global memory in a kernel launched with `use_pdl`."""
    if started_early:
        cute.arch.griddepcontrol_wait()


def follow_previous_kernel(started_early: bool) -> None:
    """For a kernel in a chain: waits for the previous one, and lets the next one start."""
    await_previous_kernel(started_early)
    release_next_kernel(started_early)


def release_next_kernel(starts_early: bool = True) -> None:
    if starts_early:
        cute.arch.griddepcontrol_launch_dependents()
