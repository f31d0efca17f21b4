"""The measurement of each call, and the file that stores measurements.

The file has a line of JSON for the card, and then one for each call. So a run that is cut short
loses nothing. It holds calls and not features, and stays right when an op's features change.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsl_kernels.policy import arch as archs
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline
from dsl_kernels.policy.workload.fields import from_json, to_json
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.op import Op

FORMAT_VERSION = 1

# A policy expects calls that PyTorch made, and may fail on one that a person wrote.
_ERRORS_OF_BAD_DATA = ArithmeticError, AssertionError, LookupError, RecursionError, ValueError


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


def by_op(found: Iterable[Measurement]) -> dict[Op, list[Measurement]]:
    groups: dict[Op, list[Measurement]] = {}
    for each in found:
        groups.setdefault(each.op, []).append(each)
    return groups


def read(path: Path, ops: Mapping[str, Op]) -> tuple[Origin, list[Measurement]]:
    """Reads the measurements of `ops` from a file.

    A file may be older than this release. So a call of an op that is not registered, or one that no
    kernel serves, is left out with a warning.
    """
    number, left_out = 1, Counter[str]()
    try:
        head, *lines = path.read_bytes().splitlines() or [b""]
        origin, found = _origin(json.loads(head)), []
        for number, line in enumerate(lines, start=2):  # noqa: B007
            if not line.strip():
                continue
            name = _op_name(record := json.loads(line))
            if name in ops:
                measurement = _measurement(ops[name], record)
                if why := _unusable(measurement, origin):
                    left_out[f"{name}: {why.reason}"] += 1
                else:
                    found.append(measurement)
            elif name not in registry.ops:
                left_out[f"the unknown op {name!r} (--import MODULE adds your own)"] += 1
    except OSError as error:
        raise MeasurementsError(f"{path} cannot be read: {error.strerror}") from None
    except _ERRORS_OF_BAD_DATA as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        message = f"{path}, line {number}: not what `tune --save` writes: {cause}"
        raise MeasurementsError(message) from None
    for what, count in left_out.items():
        logger.warning("dsl-kernels: Leaving out %d of the calls in %s, for %s.", count, path, what)
    return origin, found


def _origin(record: Any) -> Origin:
    match record:
        case {"version": version} if version != FORMAT_VERSION:
            found = json.dumps(version)
            raise ValueError(f"it has version {found}, and this release reads {FORMAT_VERSION}")
        case {"version": _, "card": str(card), "arch": str(arch), "made_with": dict(made_with)}:
            return Origin(card, arch if arch == archs.HOST else archs.parse(arch), made_with)
    raise ValueError('it must have "version", "card", "arch" and "made_with"')


def _op_name(record: Any) -> str:
    match record:
        case {"op": str(name), "call": dict()}:
            return name
    raise ValueError('it must have "op" and "call"; to pool files, give each its own --from')


def _measurement(op: Op, record: dict[str, Any]) -> Measurement:
    call = from_json(op.call, record["call"])
    match record:
        case {"fault": str(fault)} if fault:
            return Measurement(op, call, fault=fault)
        case {"ours": [_, _] as ours, "stock": [_, _] as stock} if "fault" not in record:
            if not all(type(us) in (int, float) and 0 < us < math.inf for us in (*ours, *stock)):
                raise ValueError("a time is not a positive, finite number")
            timing = Timing(Times(*map(float, ours)), Times(*map(float, stock)))
            return Measurement(op, call, timing)
    raise ValueError('it must have either two times in each of "ours" and "stock", or a "fault"')


def _unusable(measurement: Measurement, origin: Origin) -> Decline | None:
    """Why a timed call has no features to fit rules to. A fault always counts."""
    op, call = measurement.op, measurement.call
    if measurement.timing is None:
        return None
    card = Card(op.target(origin.arch), origin.card)
    if isinstance(kernels := op.kernels(call, card), Decline):
        return kernels
    return None if profiles.features_of(op, call) else Decline("no rule applies to such a call")
