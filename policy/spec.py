"""The two answers that a policy can give."""

from __future__ import annotations

from dataclasses import dataclass

RungValue = bool | int | str


@dataclass(frozen=True)
class Spec:
    """Everything that is fixed when a kernel is compiled. All else is a run-time value."""

    op: str
    dtype: str
    rung: tuple[tuple[str, RungValue], ...]
    arch: str

    def __post_init__(self) -> None:
        # A policy passes on its card, and a kernel serves every card of the arch.
        object.__setattr__(self, "arch", str(self.arch))

    @classmethod
    def of(cls, op: str, dtype: str, arch: str, **rung: RungValue) -> Spec:
        return cls(op, dtype, tuple(rung.items()), arch)

    def __str__(self) -> str:
        rung = ",".join(f"{name}={value}" for name, value in self.rung)
        return (
            f"{self.op}[{self.dtype},{rung},{self.arch}]"
            if rung
            else (f"{self.op}[{self.dtype},{self.arch}]")
        )


class Moot(str):
    """The reason of a call that was never a candidate, such as one that another op serves.

    `stats()` counts such calls like any other, and reports leave them out.
    """


@dataclass(frozen=True)
class Decline:
    """Why stock PyTorch serves a call, in words that a user can act on."""

    reason: str
