"""Writes a package's calls, brackets and kernels as the tables that `serve.h` reads."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dsl_kernels.policy.arch import HOST
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compiling import toolchain
from dsl_kernels.runtime.graphs.sites import SiteNumber, SiteTensor
from dsl_kernels.runtime.native.build import ffi_headers
from dsl_kernels.runtime.native.launches import Move
from dsl_kernels.runtime.packages.brackets import DTYPES, Launch
from dsl_kernels.runtime.packages.calls import Call, Served
from dsl_kernels.runtime.settings import compiled_for

_PARAMETERS = (
    "int64_t call, const AtenTensorHandle* tensors, int64_t tensor_count, "
    "const int64_t* integers, int64_t integer_count, ..."
)
DECLARATIONS = [
    f"AOTITorchError aoti_torch_{device}_dsl_kernels_serve({_PARAMETERS})"
    for device in ("cpu", "cuda")
]
"""The C declarations of `calls.SERVE`, under the names that AOTInductor calls."""

_LEAST_DRIVERS = {"cu12": "575.51.03", "cu13": "580"}


def needs(specs: Iterable[Spec]) -> str:
    """What a host must have to run these kernels."""
    tools = toolchain.toolchain()
    text = f"nvidia-cutlass-dsl {tools.compiler} ({tools.cuda}) and apache-tvm-ffi {tools.ffi}"
    if not (archs := sorted({compiled_for(spec.arch) for spec in specs if spec.arch != HOST})):
        return text
    driver = _LEAST_DRIVERS.get(tools.cuda, f"for CUDA {tools.cuda.removeprefix('cu')}")
    return f"{text}, on an {' and an '.join(archs)} GPU with NVIDIA driver {driver} or later"


def write(served: Sequence[Served], kernels: Mapping[Spec, str]) -> str:
    """The package's C++ source. `kernels` maps each spec to the file that holds its library."""
    lines = ['#include "serve.h"', "namespace dsl_kernels {"]
    for place, (spec, file) in enumerate(kernels.items()):
        lines.append(f"DSL_KERNELS_EMBED(kernel_{place}, {_text(str(spec))}, {_text(file)})")
    libraries = (
        _library(ffi_headers().parent / "lib" / "libtvm_ffi.so", depth=3),
        _library(toolchain.runtime_library(), depth=4),
    )
    lines.append(f"const Needs kNeeds{_braces([_text(needs(kernels)), *libraries])};")
    for each in served:
        lines += _tables(each, list(kernels))
    cases = (f"case {each.number}: return &call_{each.number};" for each in served)
    lines += ["const Call* find_call(int64_t number) {", "switch (number) {", *cases, "}"]
    return "\n".join([*lines, "return nullptr;", "}", "}", ""])


def _library(path: Path, depth: int) -> str:
    """The initialiser of a `Library` in `libraries.h`.

    The last `depth` parts of `path` are its path relative to site-packages.
    """
    places = path.name, "/".join(path.parts[-depth:]), str(path.absolute())
    return _braces(map(_text, places))


def _tables(served: Served, specs: list[Spec]) -> Iterator[str]:
    """Yield the C++ tables for one call.

    Long tables are arrays of plain integers, which compile much faster than arrays of structs.
    """
    call, tree, number = served.call, served.tree, served.number
    places = {bracket: place for place, bracket in enumerate(tree.brackets)}
    steps: list[int] = []
    moves: list[int] = []
    dtypes: dict[torch.dtype, int] = {}
    brackets = []
    for bracket in tree.brackets:
        start = len(steps) // 4, len(moves) // 2
        for place in range(bracket.first_own_step, len(bracket.steps)):
            otherwise = bracket.otherwise.get(place)
            steps += *bracket.steps[place], places[otherwise] if otherwise else 0
        kernel = "nullptr"
        if isinstance(bracket.answer, Launch):
            kernel = f"&kernel_{specs.index(bracket.answer.spec)}"
            for kind, operand in bracket.answer.moves:
                if kind == Move.ALLOCATE:
                    operand = dtypes.setdefault(DTYPES[operand], len(dtypes))
                moves += kind, operand
        ends = len(steps) // 4, len(moves) // 2
        brackets.append(
            _braces([bracket.first_own_step, start[0], ends[0], start[1], ends[1], kernel])
        )

    yield f"const int64_t steps_{number}[]{_braces(map(_integer, steps))};"
    yield f"const int64_t moves_{number}[]{_braces(map(_integer, moves))};"
    yield f"const Bracket brackets_{number}[]{_braces(brackets)};"
    name, _, variant = call.overload.partition(".")
    inputs = (_braces([len(x.shape), _dtype(x.dtype)]) for x in served.sizes.tensors)
    results = zip(call.dim_orders, call.dtypes, strict=True)
    fields = {
        "name": _text(name),
        "overload": _text(variant.removeprefix("default")),
        "arguments": _braces(_stock_arguments(call)),
        "inputs": _braces(inputs),
        "device_type": f"aoti_torch_device_type_{call.op.device}",
        "results": _braces(_braces([_braces(order), _dtype(dtype)]) for order, dtype in results),
        "buffer_types": _braces(map(_dtype, dtypes)),
        "brackets": f"brackets_{number}",
        "steps": f"steps_{number}",
        "moves": f"moves_{number}",
    }
    yield f"const Call call_{number}{_braces(f'.{k} = {v}' for k, v in fields.items())};"


def _stock_arguments(call: Call) -> Iterator[str]:
    for place, parameter in enumerate(compat.schema_of(call.overload).arguments):
        if parameter.kwarg_only:
            value = call.site.kwargs.get(parameter.name, parameter.default_value)
        else:
            value = call.site.args[place]
        is_boxed = isinstance(parameter.type, torch.OptionalType) and value is not None
        wanted = parameter.type.getElementType() if is_boxed else parameter.type
        kind = {SiteTensor: "kTensor", SiteNumber: "kInteger"}.get(type(value), "kConstant")
        bits = 0
        if kind == "kConstant" and value is not None:
            is_float = isinstance(wanted, torch.FloatType)
            bits = struct.unpack("q", struct.pack("d", value))[0] if is_float else int(value)
        yield _braces([f"Argument::{kind}", _integer(bits), str(is_boxed).lower()])


def _dtype(dtype: torch.dtype) -> str:
    return f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"


def _integer(number: int) -> str:
    return "INT64_MIN" if number == -(2**63) else str(int(number))


def _braces(items: Iterable[Any]) -> str:
    return "{" + ",".join(map(str, items)) + "}"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
