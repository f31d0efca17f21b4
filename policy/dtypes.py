"""The ways that people spell a dtype."""

from __future__ import annotations

import re

ANY = "any"
"""The dtype in the spec of a kernel that only moves bits."""

FLOAT_SIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
"""The floating-point dtypes that most kernels serve, and the bytes in an element."""
KEY_SIZES = FLOAT_SIZES | {"int32": 4, "int64": 8}
"""The dtypes that the sorting and selection kernels serve, and the bytes in an element."""

_ALIASES = {
    "float32": ("fp32", "f32", "float", "single"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float64": ("fp64", "f64", "double"),
    "int8": ("i8",),
    "int16": ("i16", "short"),
    "int32": ("i32", "int"),
    "int64": ("i64", "long"),
    "uint8": ("u8",),
    "bool": (),
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases)}
# A recorded job may have used PyTorch's rarer dtypes. They are accepted, but have no aliases.
_RARE = re.compile(
    r"uint(16|32|64)|u?int[1-7]|b?complex(32|64|128)|float[468]_e\dm\d\w*|(qu?int|bits)[\dx]+"
)


def parse(spelling: str) -> str:
    """PyTorch's name for a dtype, without `torch.`: bf16 and torch.bfloat16 give bfloat16."""
    word = spelling.strip().lower().removeprefix("torch.")
    if word in _NAMES:
        return _NAMES[word]
    if _RARE.fullmatch(word):
        return word
    raise ValueError(f"unknown dtype {spelling!r}; use one of {', '.join(_ALIASES)}")
