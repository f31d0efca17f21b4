"""What each feature of an op means, so that a profile's rule can be given as a sentence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_SCALES = (10**12, "trillion"), (10**9, "billion"), (10**6, "million")
_OPPOSITES = {"true": "false", "false": "true"}


class Meaning:
    """The words for one feature.

    `subject` is a singular noun. It "is" an integer, or "has" that many of `unit`. `values` says
    what it is for each of a string's values, or for `true`, whose denial is the default `false`.
    """

    def __init__(self, subject: str, unit: str = "", **values: str) -> None:
        denial = {"false": f"not {values['true']}"} if "true" in values else {}
        self._subject, self._unit, self._values = subject, unit, denial | values

    def within(self, over: int | None, at_most: int | None) -> str:
        limits = [(word, n) for word, n in (("over", over), ("at most", at_most)) if n is not None]
        amounts = " but ".join(f"{word} {_number(limit)}" for word, limit in limits)
        return self._clause(amounts, holds=True, is_one=limits[-1][1] == 1)

    def among(self, words: Sequence[str], *, holds: bool) -> str:
        words = [word.lower() if word.lower() in _OPPOSITES else word for word in words]
        if not holds and len(words) == 1 and words[0] in _OPPOSITES:
            words, holds = [_OPPOSITES[words[0]]], True
        values = listed((self._values.get(word, word) for word in words), "or")
        return self._clause(values, holds=holds, is_one=words == ["1"])

    def _clause(self, value: str, *, holds: bool, is_one: bool) -> str:
        if not self._unit:
            return f"{self._subject} {'is' if holds else 'is not'} {value}"
        units = self._unit if is_one else f"{self._unit}s"
        return f"{self._subject} {'has' if holds else 'does not have'} {value} {units}"


class Name(str):
    """A feature's name that knows the feature's meaning."""

    meaning: Meaning

    @classmethod
    def of(cls, name: str, meaning: Meaning) -> Name:
        result = cls(name)
        result.meaning = meaning
        return result


def described(**meanings: Meaning | str) -> Callable[[F], F]:
    """Decorates an op's `features` with the meaning of each. A string is just the subject."""
    names = {
        name: Name.of(name, Meaning(each) if isinstance(each, str) else each)
        for name, each in meanings.items()
    }

    def decorate(features: F) -> F:
        @functools.wraps(features)
        def with_meanings(*args: Any) -> Any:
            found = features(*args)
            return found and {names.get(name, name): value for name, value in found.items()}

        return cast(F, with_meanings)

    return decorate


def listed(items: Iterable[str], conjunction: str = "and") -> str:
    *others, last = items
    if len(others) > 1:
        return f"{', '.join(others)}, {conjunction} {last}"
    return f" {conjunction} ".join([*others, last])


def _number(value: int) -> str:
    """A large round number gets a word. No digit is ever dropped."""
    for scale, word in _SCALES:
        if scale <= value < 1000 * scale and value % (scale // 10) == 0:
            return f"{value / scale:g} {word}"
    return f"{value:,}"


# The meanings that several ops share.
BYTES = Meaning("the input", "byte")
ELEMENTS = Meaning("the input", "element")
ITEM_SIZE = Meaning("an element", "byte")
ROWS = Meaning("the number of rows")
ROW_LENGTH = Meaning("a row", "element")
STRIDED = Meaning("the input", true="strided")
TRAINING = Meaning("a gradient", true="needed")
LENGTH = Meaning("a sequence", "token")
HEAD_SIZE = Meaning("the head size")
SCORES = Meaning("the number of scores")
PRODUCTS = Meaning("the product of queries and keys", "multiply-add")
GROUP = Meaning("the number of query heads per key head")
