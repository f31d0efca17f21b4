"""Decoding steps of every kind, and their errors against float64."""

from typing import NamedTuple

import torch

from dsl_kernels import cutedsl
from dsl_kernels.ops.step_attention import formula
from dsl_kernels.ops.step_attention.benchmarks import in_float64, random_step
from dsl_kernels.ops.step_attention.binding import step_attention
from dsl_kernels.policy.step_attention import StepCall


def plain(step):
    return step._replace(eps=None, cos=None, sin=None)


def tables(columns, shared=False, **form):
    def change(step):
        cos, sin = (x[: 1 if shared else None, ..., :columns] for x in (step.cos, step.sin))
        return step._replace(cos=cos, sin=sin, **form)

    return change


def masked(shown):
    """`shown(key, sequence, slot)` says which keys the mask shows."""

    def change(step):
        batch, _, capacity, _ = step.keys.shape
        key, sequence = (torch.arange(n, device=step.q.device) for n in (capacity, batch))
        mask = shown(key, sequence[:, None], step.slot)
        return step._replace(mask=mask.view(-1, 1, 1, capacity))

    return change


def fields(**changed):
    return lambda step: step._replace(**changed)


def heads_first(step):
    q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in step[:3])
    return step._replace(q=q, k=k, v=v)


def unaligned(step):
    q, k, v = (torch.cat([x[..., :1], x], -1)[..., 1:] for x in step[:3])
    return step._replace(q=q, k=k, v=v)


padded = masked(lambda key, sequence, slot: key >= sequence * 397 % (slot + 1))
window = masked(lambda key, sequence, slot: key > slot - 300)
scattered = masked(lambda key, sequence, slot: (key * 7 + sequence) % 53 < 9)
one_empty = masked(lambda key, sequence, slot: (key >= 0) & (sequence != 1))
only_oldest = masked(lambda key, sequence, slot: key < 5)
settled = fields(is_cache_settled=True)

# By name: the call, the slot, and what to change in a step that has a norm and a rotation.
CASES = {
    "one sequence": (StepCall(1, 16, 8, 128, 1024), 700, settled),
    "first token": (StepCall(2, 4, 2, 128, 64), 0),
    "last slot": (StepCall(3, 8, 2, 128, 256), 255, plain),
    "start of a tile": (StepCall(1, 8, 8, 128, 2048), 1024, heads_first, settled),
    "nearly empty": (StepCall(1, 8, 2, 128, 16384), 20),
    "long": (StepCall(1, 7, 1, 128, 32768), 30001, settled),
    "long window": (StepCall(1, 8, 4, 128, 16384), 16000, window),
    "padded batch": (StepCall(32, 16, 8, 128, 1024), 777, padded, settled),
    "large batch": (StepCall(150, 4, 4, 64, 192), 130, padded),
    "many rounds": (StepCall(36, 4, 4, 64, 8192), 8000, scattered),
    "hidden rounds": (StepCall(36, 4, 4, 64, 8192), 8100, only_oldest, settled),
    "no keys": (StepCall(3, 6, 2, 64, 512), 400, one_empty),
    "group of 16": (StepCall(2, 32, 2, 128, 1024), 1000, scattered, unaligned),
    "group of 71": (StepCall(2, 71, 1, 64, 2048), 1234, padded),
    "float16": (StepCall(5, 12, 4, 128, 640, "float16"), 500, padded),
    "float32 tables": (StepCall(2, 8, 2, 128, 320, table_dtype="float32"), 300, tables(64)),
    "interleaved": (StepCall(2, 8, 2, 128, 320), 47, tables(64, True, interleaved=True)),
    "per pair": (StepCall(2, 8, 2, 64, 320), 48, tables(32, per_pair=True), fields(eps=None)),
    "both forms": (StepCall(2, 8, 2, 64, 320), 99, tables(9, interleaved=True, per_pair=True)),
    "offset": (StepCall(2, 8, 4, 256, 1024), 900, fields(weight_offset=1.0, scale=0.02), window),
    "one weight": (StepCall(2, 8, 4, 64, 128), 100, fields(k_weight=None, weight_offset=0.5)),
    "long, size 256": (StepCall(1, 4, 1, 256, 8192), 8191, settled),
    "size 32": (StepCall(3, 4, 2, 32, 512), 333, padded),
    "size 80": (StepCall(2, 8, 8, 80, 512), 333, tables(20)),
    "size 96": (StepCall(2, 9, 3, 96, 4096), 3333, scattered),
    "sharp": (StepCall(2, 8, 2, 128, 1024), 1000, plain, fields(scale=40.0)),
}


def make(call, slot, *changes, device="cuda"):
    torch.manual_seed(0)
    step = random_step(call, slot, device)
    for change in changes:
        step = change(step)
    return step


class Outcome(NamedTuple):
    """Errors are relative to float64's results, as (ours, stock's)."""

    result: tuple[float, float]
    new_key: tuple[float, float]
    is_rest_exact: bool
    """Whether the new value is, and the rest of both caches."""

    @property
    def is_right(self):
        # Without a norm or a rotation both sides make the same roundings, and chance decides.
        bounded = all(ours <= 1.25 * stock + 1e-6 for ours, stock in (self.result, self.new_key))
        return bounded and self.is_rest_exact


def outcome(step, run=step_attention):
    exact, stock = in_float64(*step), with_own_caches(step)
    results = [run(*step)]
    with cutedsl.disabled():
        results += [formula.step_attention(*each) for each in (stock, exact)]
    new_keys = [each.keys.index_select(2, step.slot) for each in (step, stock, exact)]
    stock.keys.index_copy_(2, step.slot, new_keys[0])
    is_rest_exact = torch.equal(step.keys, stock.keys) and torch.equal(step.values, stock.values)
    return Outcome(_errors(*results), _errors(*new_keys), is_rest_exact)


def with_own_caches(step):
    return step._replace(keys=step.keys.clone(), values=step.values.clone())


def _errors(ours, stock, exact):
    return tuple(float((each - exact).norm() / exact.norm()) for each in (ours, stock))
