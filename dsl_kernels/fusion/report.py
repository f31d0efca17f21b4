"""What `fuse` did, and why it left each other layer that it traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    name: str
    """The module's name, as `named_modules` gives it."""
    code: str
    """The class or the function that spells the formula out."""
    formula: str
    is_fused: bool
    detail: str
    """The formula's variety, or why the layer was not fused."""
    is_near: bool = True
    """False for code that was traced in search of the formula, and proved to be unlike it."""


@dataclass(frozen=True, repr=False)
class Report:
    fused: tuple[Layer, ...]
    near_misses: tuple[Layer, ...]
    passed_over: tuple[Layer, ...]

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> Report:
        layers = list(layers)
        fused = tuple(each for each in layers if each.is_fused)
        near = tuple(each for each in layers if each.is_near and not each.is_fused)
        return cls(fused, near, tuple(each for each in layers if not each.is_near))

    def lines(self) -> Iterator[str]:
        """Yields a line for each group of layers with the same code, formula and outcome.

        All those that were passed over share the last line.
        """
        groups: dict[tuple[str, ...], list[Layer]] = {}
        for each in (*self.fused, *self.near_misses):
            groups.setdefault((each.code, each.formula, each.detail), []).append(each)
        if not self.fused:
            yield "fused nothing"
        for first, *others in groups.values():
            layers = f"{len(others) + 1} x {first.code}"
            if first.is_fused:
                yield f"fused {layers}: {first.formula} ({first.detail})"
            else:
                where = f" ({first.name}{', ...' if others else ''})" if first.name else ""
                yield f"left {layers}{where}: like {first.formula}, but {first.detail}"
        if counts := Counter(each.code for each in self.passed_over):
            yield "passed over " + ", ".join(f"{count} x {code}" for code, count in counts.items())

    def __repr__(self) -> str:
        return "\n".join(self.lines())
