"""The stored form of an expression, which docs/score-mods.md describes.

t0:f32[_]; n0:i32; x0=sub(kv,q); where(lt(x0,n0),add(score,mul(t0[h],f32(x0))),-inf)
"""

from __future__ import annotations

import functools
import math
import re
import struct
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from dsl_kernels.policy.expression import Builder, Expression, ExpressionError, Node

T = TypeVar("T")

_DEEPEST = 12  # A value nested this deeply gets a name. The parser allows a few times as much.
_CONSTANT = re.compile(r"(-?\d{1,20})(_i64)?|(-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)|nan)(_f64)?")
_TOKEN = re.compile(r"-?\w[\w.]*(?:(?<=\de)[-+]\w+)?|\S", re.ASCII)
_NAME = re.compile(r"[ntx]\d+")


def write(expression: Expression) -> str:
    """The expression's canonical text."""
    uses = Counter(operand for node in expression.nodes for operand in node.operands)
    counts: Counter[str] = Counter()
    declarations, definitions = [], []
    texts: dict[Node, str] = {}
    depths: Counter[Node] = Counter()

    def name(letter: str) -> str:
        counts[letter] += 1
        return f"{letter}{counts[letter] - 1}"

    for node in expression.nodes:
        operands = [texts[operand] for operand in node.operands]
        if node.op in ("tensor", "number"):
            text = name(node.op[0])
            dimensions = f"[{','.join('_' * node.rank)}]" if node.op == "tensor" else ""
            declarations.append(f"{text}:{node.type}{dimensions}")
        elif not operands:
            text = _write_constant(node) if node.op == "constant" else node.op
        else:
            if node.op == "load":
                text = f"{operands[0]}[{','.join(operands[1:])}]"
            else:
                text = f"{node.op}({','.join(operands)})"
            depth = 1 + max(depths[operand] for operand in node.operands)
            if uses[node] > 1 or (depth == _DEEPEST and uses[node]):
                text, definition, depth = name("x"), text, 0
                definitions.append(f"{text}={definition}")
            depths[node] = depth
        texts[node] = text
    return "; ".join((*declarations, *definitions, texts[expression.result]))


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Expression:
    """Raises `ExpressionError`, which says where the fault is."""
    parser = _Parser(text)
    try:
        return parser.expression()
    except ExpressionError as error:
        shown = text if len(text) < 200 else text[:200] + "..."
        raise ExpressionError(f"{error} (near column {parser.column} of {shown!r})") from None


def _write_constant(node: Node) -> str:
    if node.type == "bool":
        return str(node.value).lower()
    if node.type == "f32" and math.isfinite(node.value):
        # The fewest digits that read back as the same float32.
        shorter = (float(f"{node.value:.{digits}g}") for digits in range(1, 10))
        return repr(next(x for x in shorter if struct.pack("f", x) == struct.pack("f", node.value)))
    return repr(node.value) + (f"_{node.type}" if node.type.endswith("64") else "")


class _Parser:
    def __init__(self, text: str) -> None:
        self.column = 1
        self._tokens = _TOKEN.finditer(text)
        self._build = Builder()
        self._names = dict(self._build.inputs)
        self._names.update(
            true=self._build.constant("bool", True), false=self._build.constant("bool", False)
        )
        self._next = ""
        self._take()

    def expression(self) -> Expression:
        while True:
            word = self._take()
            if self._next not in (":", "="):
                break
            if not _NAME.fullmatch(word):
                raise ExpressionError(f"a name is n, t or x and then digits, not {word!r}")
            if word in self._names:
                raise ExpressionError(f"{word} is defined twice")
            declares = self._take() == ":"
            self._names[word] = self._argument() if declares else self._value(self._take(), 0)
            self._expect(";")
        result = self._value(word, 0)
        self._expect("")
        return Expression.of(result)

    def _argument(self) -> Node:
        type = self._take()
        if self._next != "[":
            return self._build.number(type)
        return self._build.tensor(type, len(self._list("]", lambda: self._expect("_"))))

    def _value(self, word: str, depth: int) -> Node:
        def operand() -> Node:
            return self._value(self._take(), depth + 1)

        if depth > 4 * _DEEPEST:
            raise ExpressionError("values are nested too deeply; give some of them names")
        if self._next == "(":
            return self._build(word, *self._list(")", operand))
        if constant := _CONSTANT.fullmatch(word):
            integer, long, real, double = constant.groups()
            if integer:
                return self._build.constant("i64" if long else "i32", int(integer))
            return self._build.constant("f64" if double else "f32", float(real))
        if word not in self._names:
            raise ExpressionError(f"expected a value, not {_show(word)}")
        if self._next == "[":
            return self._build.load(self._names[word], *self._list("]", operand))
        return self._names[word]

    def _list(self, closing: str, item: Callable[[], T]) -> list[T]:
        self._take()
        items = [] if self._next == closing else [item()]
        while self._next == ",":
            self._take()
            items.append(item())
        self._expect(closing)
        return items

    def _expect(self, token: str) -> str:
        if self._next != token:
            raise ExpressionError(f"expected {_show(token)}, not {_show(self._next)}")
        return self._take()

    def _take(self) -> str:
        taken, following = self._next, next(self._tokens, None)
        self._next = following[0] if following else ""
        if following:
            self.column = following.start() + 1
        return taken


def _show(token: str) -> str:
    return repr(token) if token else "the end"
