"""The measurement of each call, and the file that stores measurements.

The file has a line of JSON for the card, and then one for each call. So a run that is cut short
loses nothing. It holds calls and not features, and stays right when an op's features change.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsl_kernels.policy.workload.fields import from_json, to_json
from dsl_kernels.runtime.op import Op

FORMAT_VERSION = 1


class MeasurementsError(ValueError):
    """A file of measurements cannot be used. The message names the file and the cause."""


class Times(NamedTuple):
    """Microseconds for one call."""

    device: float
    host: float

    @property
    def end_to_end(self) -> float:
        """The longer of the two times, since the host queues a call while the GPU runs the last."""
        return max(self)


class Timing(NamedTuple):
    ours: Times
    stock: Times

    @property
    def speed_up(self) -> float:
        """The lower of two speed-ups: in device time, and end to end.

        A busy GPU or a CUDA graph sees the first. An eager loop of only this call sees the second.
        """
        ours, stock = self
        return min(stock.device / ours.device, stock.end_to_end / ours.end_to_end)


@dataclass(frozen=True)
class Measurement:
    op: Op
    call: Any
    timing: Timing | None = None
    fault: str | None = None
    """What went wrong with our kernel. There is then no timing."""

    def render(self) -> str:
        record = {"op": self.op.name, "call": to_json(self.call)}
        if self.timing is None:
            return json.dumps({**record, "fault": self.fault})
        ours, stock = ([round(us, 2) for us in times] for times in self.timing)
        return json.dumps({**record, "ours": ours, "stock": stock})


class Origin(NamedTuple):
    card: str
    arch: str
    made_with: Mapping[str, str]

    def render(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **self._asdict()})


def read(path: Path, ops: Mapping[str, Op]) -> tuple[Origin, list[Measurement]]:
    """Reads a file of measurements, skipping those of any op that is not in `ops`."""
    number = 1
    try:
        head, *lines = path.read_bytes().splitlines() or [b""]
        origin, found = _origin(json.loads(head)), []
        for number, line in enumerate(lines, start=2):  # noqa: B007
            if (record := json.loads(line))["op"] in ops:
                found.append(_measurement(ops[record["op"]], record))
    except OSError as error:
        raise MeasurementsError(f"{path} cannot be read: {error.strerror}") from None
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"not what `tune --save` writes: {error}"
        raise MeasurementsError(f"{path}, line {number}: {cause}") from None
    return origin, found


def _origin(record: Any) -> Origin:
    match record:
        case {"version": version} if version != FORMAT_VERSION:
            raise ValueError(f"it has version {version}, and this release reads {FORMAT_VERSION}")
        case {"version": _, "card": str(card), "arch": str(arch), "made_with": dict(made_with)}:
            return Origin(card, arch, made_with)
    raise ValueError("it must name a version, a card and an arch")


def _measurement(op: Op, record: dict[str, Any]) -> Measurement:
    call = from_json(op.call, dict(record["call"]))
    if "fault" in record:
        return Measurement(op, call, fault=str(record["fault"]))
    timing = Timing(*(Times(*map(float, record[side])) for side in Timing._fields))
    if not all(us > 0 for times in timing for us in times):
        raise ValueError("a time is not positive")
    return Measurement(op, call, timing)
