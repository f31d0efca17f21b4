from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels.policy import workload
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.workload import WorkloadError
from dsl_kernels.policy.workload.fields import FieldError

SAMPLE = Path(__file__).parent / "samples/workload-v1.json"
SAMPLE_CALLS = [
    ("topk", TopKCall(shape=(2048, 4096), k=64, dtype="float32")),
    ("topk", TopKCall(shape=(32, 131072), k=256, dtype="bfloat16", sorted=False)),
    ("topk", TopKCall(shape=(8192, 256), k=8, dtype="float16", deterministic=True)),
]


@dataclass(frozen=True)
class Node:
    operation: Literal["add", "mul"]
    operands: tuple[Node | float | int | str, ...]


@dataclass(frozen=True)
class Rich:
    dtype: str
    size: tuple[int, int] = (1, 1)
    scale: float | None = None
    mask_dtype: str | None = None
    expression: Node | None = None

    def __post_init__(self):
        if min(self.size) < 0:
            raise ValueError("a size cannot be negative")


KINDS = {"topk": TopKCall, "rich": Rich}
TOPK = {"op": "topk", "shape": [4, 4096], "k": 64, "dtype": "float32"}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("workloads") / "job.json"

    def read(data):
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return workload.read_calls(path, KINDS)

    return read


def test_the_sample_of_format_1_reads_and_is_what_we_write():
    assert workload.read_calls(SAMPLE, KINDS) == SAMPLE_CALLS
    records = [workload.to_record(op, call) for op, call in SAMPLE_CALLS * 2]
    assert workload.render(records) == (SAMPLE.read_bytes(), 0)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("bfloat16", "BF16").replace("float32", "torch.float").encode(),
        lambda text: text.replace("4096", "4096.0").encode(),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "dtype spellings", "whole floats", "reformatted"],
)
def test_an_edited_file_reads_the_same(read, save):
    calls = read(save(SAMPLE.read_text()))
    assert repr(calls) == repr(SAMPLE_CALLS)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (TOPK | {"op": "top_k"}, "entry 2: unknown op 'top_k'; the ops are rich, topk"),
        (TOPK | {"op": "os.system"}, "entry 2: unknown op 'os.system'"),
        (TOPK | {"K": 8}, "entry 2 (topk): unknown field 'K'; the fields are shape, k, dtype"),
        ({"op": "topk", "shape": [4], "dtype": "half"}, "entry 2 (topk): the field 'k' is missing"),
        (TOPK | {"k": "64"}, 'entry 2 (topk): k must be an integer, not "64"'),
        (TOPK | {"k": 6.5}, "k must be an integer, not 6.5"),
        (TOPK | {"k": True}, "k must be an integer, not true"),
        (TOPK | {"k": math.inf}, "k must be an integer, not Infinity"),
        (TOPK | {"sorted": "false"}, 'sorted must be true or false, not "false"'),
        (TOPK | {"shape": "4x4096"}, 'shape must be a list, not "4x4096"'),
        (TOPK | {"shape": [4, None]}, "shape[1] must be an integer, not null"),
        (TOPK | {"strides": 1}, "strides must be a list or null, not 1"),
        (TOPK | {"dtype": "bfloat"}, "entry 2 (topk): unknown dtype 'bfloat'; use one of float32"),
        ({"op": "rich", "dtype": "half", "size": [1]}, "size must be a list of 2, not [1]"),
        ({"op": "rich", "dtype": "half", "size": [1, -1]}, "(rich): a size cannot be negative"),
        (
            {"op": "rich", "dtype": "half", "expression": {"operation": "eval", "operands": []}},
            'expression.operation must be "add" or "mul", not "eval"',
        ),
        ({"shape": [4]}, 'entry 2: must be an object that names its "op"'),
        ([], "entry 2: must be an object"),
    ],
)
def test_a_mistake_in_an_entry_names_the_entry_and_the_cause(read, record, message):
    with pytest.raises(WorkloadError, match=r"job\.json") as caught:
        read({"version": 1, "calls": [TOPK, record]})
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON: the file is empty"),
        (b'// mine\n{"version": 1}', "line 1, column 1: not valid JSON: JSON has no comments"),
        (b'{"version": 1, "calls": [{"sorted": False}]}', "Expecting value, found 'False}]}'"),
        (b'{"version": 1, "calls": [', "found the end of the file"),
        (b'{"version": "1", "calls": []}', '"version" must be a number, not "1"'),
        (b'{"version": 1,\n"calls": [{"op": "topk"},]}', "comma"),
        (b"\x80\x04cos\nsystem\n", "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[]", "is not a workload file"),
        (b'{"version": 2, "calls": []}', "has version 2; this release reads 1"),
        (b'{"version": 1}', '"calls" must be a list'),
        (b'{"version": 1, "call": []}', "unknown field 'call'"),
        (b'{"version": 1, "calls": [], "calls": []}', "'calls' appears twice"),
        (b'{"version": 1, "calls": [{"op": "a", "k": 1, "k": 2}]}', "entry 1: 'k' appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_the_file_names_the_cause(read, data, message):
    with pytest.raises(WorkloadError, match=r"job\.json") as caught:
        read(data)
    assert message in str(caught.value)


def test_the_limits_are_exact_and_come_before_any_entry_is_looked_at(read):
    empty = b'{"version": 1, "calls": []}'
    assert read(empty.ljust(16 * 2**20)) == []
    with pytest.raises(WorkloadError, match="limit of 16 MiB"):
        read(empty.ljust(16 * 2**20 + 1))
    with pytest.raises(WorkloadError, match="limit of 16 MiB"):
        workload.read_calls("/dev/zero", KINDS)
    with pytest.raises(WorkloadError, match="entry 1: must be an object"):
        read({"version": 1, "calls": [0] * 100_000})
    with pytest.raises(WorkloadError, match="limit of 100,000 entries"):
        read({"version": 1, "calls": [0] * 100_001})


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 260)])
def test_we_never_write_a_file_that_we_would_refuse(read, monkeypatch, limit, value):
    monkeypatch.setattr(workload, limit, value)
    data, left_out = workload.render(TOPK | {"k": k} for k in range(10))
    assert ([call.k for _, call in read(data)], left_out) == ([0, 1, 2], 7)


leaves = st.integers() | st.floats(allow_nan=False) | st.text()
operations = st.sampled_from(["add", "mul"])
trees = st.recursive(leaves, lambda inner: st.builds(Node, operations, st.tuples(inner, inner)))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.builds(
        Rich,
        dtype=st.sampled_from(["float16", "float8_e4m3fn"]),
        size=st.tuples(st.integers(0), st.integers(0)),
        scale=st.none() | st.floats(allow_nan=False),
        mask_dtype=st.sampled_from([None, "bool"]),
        expression=st.none() | st.builds(Node, operations, st.tuples(trees)),
    )
)
def test_any_call_of_plain_data_reads_back_exactly(read, call):
    data, _ = workload.render([workload.to_record("rich", call)])
    assert repr(read(data)) == repr([("rich", call)])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.sampled_from(["dtype", "size", "scale", "mask_dtype", "expression"]),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(["operation", "operands"]), inner)
        ),
        max_leaves=4,
    ),
)
def test_any_json_in_any_field_gives_a_call_or_a_message(read, field, value):
    try:
        [(_, call)] = read({"version": 1, "calls": [{"op": "rich", "dtype": "half", field: value}]})
    except WorkloadError as error:
        assert "entry 1 (rich): " in str(error)
    else:
        assert call in {call}  # so it holds no list or dict


@pytest.mark.parametrize("call", [Rich("half"), Rich("float16", scale=object())])
def test_a_call_that_would_not_read_back_is_not_written(call):
    with pytest.raises(FieldError):
        workload.to_record("rich", call)
