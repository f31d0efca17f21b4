"""What a model keeps from one `generate` call to the next. None of it is on the GPU."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dsl_kernels.fusion.decoding.survey import NativeCalls, Sources
from dsl_kernels.fusion.decoding.trial import Script

T = TypeVar("T")

_MOST_STATES, _MOST_SHAPES = 16, 32


class _Recent(Generic[T]):
    """Forgets what was used longest ago."""

    def __init__(self, kind: type[T], most: int) -> None:
        self._kind, self._most, self._items = kind, most, dict[Hashable, T]()

    def __getitem__(self, key: Hashable) -> T:
        self._items[key] = item = self._items.pop(key, None) or self._kind()
        for old in list(self._items)[: -self._most]:
            self._items.pop(old, None)
        return item


@dataclass
class ShapeLesson:
    """For one size of the batch and the cache."""

    waited: int = 0
    """The steps that stock has run because no call could afford to learn."""
    script: Script | None = None
    refusal: str | None = None


@dataclass
class StateLesson:
    """For one state of the model, as a survey tells them apart."""

    native_calls: NativeCalls | None = None
    """None until a step has been observed."""
    is_pure: bool = False
    """Whether a step has been seen to leave the state as it was."""
    refusal: str | None = None
    shapes: _Recent[ShapeLesson] = field(default_factory=lambda: _Recent(ShapeLesson, _MOST_SHAPES))


class Lessons:
    def __init__(self) -> None:
        self.sources = Sources()
        self.states = _Recent(StateLesson, _MOST_STATES)
        self.has_generated = False
        self.last_refusal: str | None = None
        """What the last survey led to, if that was a refusal."""
        self.stopped_early = False
        """Whether the last call ended after a few steps, before its limit. The next may too."""
        self.side_effects = 0
        """How many calls in a row have had a step that changed the state."""
