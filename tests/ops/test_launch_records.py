"""A launch that was traced at one width is the launch for every other width of its bracket."""

import itertools

import jobs
import native_hook
import pytest
import torch

from dsl_kernels import installed
from dsl_kernels.ops import host
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.runtime.native.launches import Encoding, Move
from dsl_kernels.runtime.records.traced_calls import exact_call, traced_call
from dsl_kernels.runtime.records.tracing import ARITHMETIC, REQUIREMENTS, Operation, Trace, bits_of

OPS = {op.name: op for op in installed.load_all_ops()}
ROWS, DEVICE = 300, torch.device("cuda", 0)


def arguments(name, n):
    x, weight, statistic = torch.empty(ROWS, n), torch.empty(n), torch.empty(ROWS, 1)
    query, key = (torch.empty(2, 8, length, 64, dtype=torch.bfloat16) for length in (1, n))
    return {
        "masked attention": (query, key, key, torch.empty(2, 1, 1, n, dtype=torch.bool)),
        "causal attention": (query, key, key, None, 0.0, True),
        "logsumexp": (x, [-1], False),
        "layer_norm": (x, [n], weight, weight, 1e-5),
        "rms_norm": (x, [n], weight, 1e-5),
        "layer_norm_backward": (x, x, [n], statistic, statistic, weight, weight, [True] * 3),
        "rms_norm_backward": (x, x, [n], statistic, weight, [True] * 2),
        "sort": (x,),
        "median": (x,),
        "cumsum": (x, 1),
        "topk": (x, n // 4),
        "index_add": (
            x.T.contiguous(),
            0,
            torch.empty(n // 2, dtype=torch.int64),
            x.view(n, -1)[: n // 2],
        ),
        "embedding_backward": (x.view(n, -1), torch.empty(n, dtype=torch.int32), 999, -1, False),
    }[name]


def numbers_of(value):
    if isinstance(value, torch.Tensor):
        return [*value.shape, *value.stride()]
    if type(value) is float:
        return [bits_of(value)]
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]


def traced(name, n):
    """The trace, and the moves of the launch."""
    op, args = OPS[name.split()[-1]], arguments(name, n)
    groups = list(map(numbers_of, args))
    ends = itertools.pairwise([0, *itertools.accumulate(map(len, groups))])
    trace = Trace([each for group in groups for each in group])
    args, _ = traced_call(trace, {str(i): range(*end) for i, end in enumerate(ends)}, args, {})
    call = op.describe(*args)
    record = op.launch_record(op.decide(call, Card("sm_90a")), call, DEVICE, *args)
    return trace, Encoding(record, trace, hash).moves()


def replayed(trace, moves, inputs):
    """None if the inputs are not on the trace's bracket."""
    registers = [each.value for each in inputs]
    for operation, left, right in trace.steps:
        if operation == Operation.CONSTANT:
            registers.append(left)
            continue
        registers.append((ARITHMETIC | REQUIREMENTS)[operation](registers[left], registers[right]))
        if operation in REQUIREMENTS and not registers[-1]:
            return None
    return [(kind, registers[value] if kind == Move.INTEGER else value) for kind, value in moves]


@pytest.mark.parametrize(
    "name",
    [
        *("logsumexp", "layer_norm", "rms_norm", "layer_norm_backward", "rms_norm_backward"),
        *("sort", "median", "cumsum", "topk", "index_add", "embedding_backward"),
        *("masked attention", "causal attention"),
    ],
)
def test_a_record_holds_for_its_whole_bracket(name, monkeypatch):
    monkeypatch.setattr(host, "gpu", lambda device: Gpu(132, 227 << 10))
    traces = [traced(name, n) for n in (40, 48, 197, 199, 776, 800, 4104, 4200, 20_000, 20_008)]
    shared = 0
    for (first, first_moves), (second, moves) in itertools.permutations(traces, 2):
        if found := replayed(first, first_moves, second.inputs):
            assert found == replayed(second, moves, second.inputs)
            shared += 1
    assert shared >= 6


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16])
def test_attention_with_many_queries_has_a_record_only_for_its_own_sizes(mask_dtype, monkeypatch):
    monkeypatch.setattr(host, "gpu", lambda device: Gpu(132, 227 << 10))
    op, x = OPS["attention"], torch.empty(4, 600, 8, 64, dtype=torch.bfloat16).transpose(1, 2)
    real = x, x, x, torch.empty(600, 600, dtype=mask_dtype)
    args, _ = exact_call(["query", "key", "value", "attn_mask"], real, {})
    call = op.describe(*args)
    spec = op.decide(call, Card("sm_90a"))
    record = op.launch_record(spec, call, DEVICE, *args)
    assert record.results[0].strides == x.stride()
    moves = Encoding(record, None, hash).moves()
    assert moves[:4] == [(Move.INTEGER, size) for size in x.shape]
    assert [place for kind, place in moves if kind == Move.INPUT] == [0, 1, 2, 3]
    assert op.launch_record(spec, call, DEVICE, *native_hook.traced(real)[1]) is None


@pytest.mark.no_profile
def test_the_native_hook_launches_both_passes_of_each_op_as_python_does(hook_bundle):
    code = """
        import native_hook, stub_kernels

        stub_kernels.install()
        cutedsl.enable(ops=list(dsl_kernels.runtime.registry.ops), strict=True)
        found, in_python = {}, {}
        for n in 300, 310, 320, 330, 340, 340, 340, 340, 340:
            for name, call in stub_kernels.calls(n).items():
                with native_hook.python_calls() as entered:
                    found[f"{name} {n}"] = stub_kernels.run(*call)
                in_python.setdefault(name, []).append(bool(entered))
        report(found=found, in_python=in_python)
    """
    python, native = (
        jobs.run(code, **environment).report
        for environment in (
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "1"},
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "", "DSL_KERNELS_AOT_PATH": hook_bundle},
        )
    )
    assert all(launches for launches, _ in python["found"].values())
    assert native["found"] == python["found"]
    assert [name for name, each in native["in_python"].items() if each[-1]] == []
    # Stock's backend, which sets the layout of attention's result, is asked about each new size.
    at_new_sizes = [name for name, each in native["in_python"].items() if each[4]]
    assert at_new_sizes == ["attention", "folded attention", "attention in a graph"]
