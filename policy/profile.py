"""A card's profile: for each op, rules for the calls to leave to stock, which is as fast there.

It is JSON that people can read and edit. A rule is text, such as `k > 512 and sorted = false`.
"""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsl_kernels.policy.wording import Meaning, Name, listed

FORMAT_VERSION = 1
MAX_BYTES = 4 * 2**20

Features = Mapping[str, int | bool | str]
"""The values that describe a call, for rules to test. An integer may be a traced integer.

`wording.described` gives the keys their meanings, for the reasons that users see.
"""

COMPILED = Name.of("compiled", Meaning("the call", true="compiled"))
"""The feature that every op has."""

_AND = re.compile(r"(?<=\s)and(?=\s)")
_BOUND = re.compile(r"(\w+) *(<=|>) *(\d{1,30}|\d{1,3}(?:,\d{3}){1,9})", re.ASCII)
_CHOICE = re.compile(r"(\w+) *(=|!=) *([\w.+-]+(?:\|[\w.+-]+)*)", re.ASCII)


class ProfileError(ValueError):
    """A profile cannot be used."""


class Word(str):
    """A feature's value that knows the feature's other values, so that a rule's typo is caught."""

    among: tuple[str, ...]

    @classmethod
    def of(cls, word: object, among: tuple[str, ...]) -> Word:
        result = cls(word)
        result.among = among
        return result


class Bound(NamedTuple):
    """A test of an integer."""

    feature: str
    relation: str
    """Either `<=` or `>`."""
    limit: int

    def holds(self, features: Features) -> bool:
        value: Any = features[self.feature]
        return bool(value <= self.limit) == (self.relation == "<=")

    def fits(self, value: object) -> bool:
        return not is_category(value)

    def __str__(self) -> str:
        return f"{self.feature} {self.relation} {self.limit:,}"


class Choice(NamedTuple):
    """A test for exact values, which is the only kind for a bool or a string."""

    feature: str
    relation: str
    """Either `=` or `!=`."""
    words: tuple[str, ...]

    def holds(self, features: Features) -> bool:
        value: Any = features[self.feature]
        if isinstance(value, bool):
            # Kernels' names write `True` as Python does, and people copy that.
            found = word_for(value) in map(str.lower, self.words)
        else:
            found = value in (self.words if isinstance(value, str) else map(int, self.words))
        return found == (self.relation == "=")

    def fits(self, value: object) -> bool:
        if isinstance(value, bool):
            return all(word.lower() in ("true", "false") for word in self.words)
        return is_category(value) or all(word.isdigit() and len(word) < 30 for word in self.words)

    def __str__(self) -> str:
        return f"{self.feature} {self.relation} {'|'.join(self.words)}"


Condition = Bound | Choice


@dataclass(frozen=True)
class Rule:
    """Conditions that must all hold. A rule with none matches every call, and reads `always`."""

    conditions: tuple[Condition, ...]

    @classmethod
    def parse(cls, text: str) -> Rule:
        parts = [] if text.strip() == "always" else _AND.split(text.strip())
        return cls(tuple(_condition(part.strip()) for part in parts))

    @classmethod
    def exactly(cls, features: Features) -> Rule:
        return cls(tuple(Choice(name, "=", (word_for(value),)) for name, value in features.items()))

    def holds(self, features: Features) -> bool:
        return all(condition.holds(features) for condition in self.conditions)

    def in_words(self, features: Features) -> str:
        """A clause to follow "where". A feature that has no words of its own goes by its name."""
        meanings: dict[str, Meaning] = {
            name: name.meaning for name in (*features, COMPILED) if isinstance(name, Name)
        }
        return _clause(self.conditions, *(meanings.get(each.feature) for each in self.conditions))

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions)) or "always"


@dataclass(frozen=True)
class Edges:
    """One op's part of a profile: the rules that divide its calls between stock and our kernels."""

    stock_where: tuple[Rule, ...] = ()
    ours_where: tuple[Rule, ...] = ()
    """Exceptions to `stock_where`. A call that matches one of these is routed to our kernels."""
    off: str | None = None
    """Why no call may use the op's kernels on this card. Any rules are kept, but not used."""
    calls: int = 0
    """How many calls were measured to make the rules."""

    def check(self, features: Features) -> None:
        """Raises `ProfileError` if the rules were written for other features, or other words."""
        for condition in (
            each for rule in self.stock_where + self.ours_where for each in rule.conditions
        ):
            value = features.get(condition.feature)
            if value is None or not condition.fits(value):
                raise ProfileError(
                    f"`{condition}` does not fit its features, {', '.join(features)}"
                )
            if isinstance(value, Word) and isinstance(condition, Choice):
                for word in condition.words:
                    if word not in value.among:
                        raise ProfileError(
                            f"in `{condition}`, {condition.feature} is never {word!r}; "
                            f"its values are {', '.join(value.among)}"
                        )

    def rule_for(self, features: Features) -> str | None:
        """The first rule that leaves such a call to stock, in words."""
        if any(rule.holds(features) for rule in self.ours_where):
            return None
        holding = (rule for rule in self.stock_where if rule.holds(features))
        return next((rule.in_words(features) for rule in holding), None)


@dataclass(frozen=True)
class Profile:
    card: str
    """The card's name, as the driver reports it."""
    ops: Mapping[str, Edges]
    made_with: Mapping[str, str] = field(default_factory=dict)
    """Versions, for people to read."""

    @classmethod
    def parse(cls, data: bytes) -> Profile:
        if len(data) > MAX_BYTES:
            raise ProfileError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        try:
            document = json.loads(data, object_pairs_hook=_without_repeats)
        except ProfileError:
            raise
        except (ValueError, RecursionError) as error:
            raise ProfileError(f"it is not valid JSON: {error}") from None
        match document:
            case {"version": version} if version != FORMAT_VERSION:
                found = json.dumps(version)
                raise ProfileError(f"it has version {found}; this release reads {FORMAT_VERSION}")
            case {"version": _, "card": str(card), "ops": dict(ops)}:
                _require_known("it", document, ("version", "card", "made_with", "ops"))
                made_with = document.get("made_with")
                edges = {name: _edges(name, each) for name, each in ops.items()}
                return cls(card, edges, made_with if isinstance(made_with, dict) else {})
        raise ProfileError('it must read {"version": 1, "card": "...", "ops": {...}}')

    def render(self) -> bytes:
        ops = {name: _as_json(self.ops[name]) for name in sorted(self.ops)}
        head = {"version": FORMAT_VERSION, "card": self.card, "made_with": dict(self.made_with)}
        return (json.dumps({**head, "ops": ops}, indent=2) + "\n").encode()


def file_name(card: str) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '-', card.lower()).strip('-')}.json"


def is_category(value: object) -> bool:
    return isinstance(value, (bool, str))


def word_for(category: object) -> str:
    return json.dumps(category) if isinstance(category, bool) else str(category)


@functools.lru_cache(maxsize=1024)  # A job may meet one rule with every new shape.
def _clause(conditions: tuple[Condition, ...], *meanings: Meaning | None) -> str:
    clauses, limits = {}, dict[str, dict[str, int]]()
    for each, meaning in zip(conditions, meanings, strict=True):
        meaning = meaning or Meaning(each.feature)
        if isinstance(each, Choice):
            clauses[str(each)] = meaning.among(each.words, holds=each.relation == "=")
        else:  # The bounds of one feature make one clause.
            known = limits.setdefault(each.feature, {})
            tighter = max if each.relation == ">" else min
            known[each.relation] = tighter(each.limit, known.get(each.relation, each.limit))
            clauses[each.feature] = meaning.within(known.get(">"), known.get("<="))
    return listed(clauses.values() or ["the op is called at all"])


def _condition(text: str) -> Condition:
    if found := _BOUND.fullmatch(text):
        return Bound(found[1], found[2], int(found[3].replace(",", "")))
    if found := _CHOICE.fullmatch(text):
        return Choice(found[1], found[2], tuple(found[3].split("|")))
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    raise ProfileError(f"{shown!r} is not a condition such as `n <= 8`, `n > 8` or `mask = a|b`")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a name that an object has twice, of which json would silently keep the last."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ProfileError(f"{name!r} appears twice")
    return dict(pairs)


def _require_known(owner: str, fields: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in fields:
        if name not in known:
            raise ProfileError(
                f"{owner} has an unknown field {name!r}; the fields are {', '.join(known)}"
            )


def _edges(op: str, fields: Any) -> Edges:
    if isinstance(fields, dict):
        _require_known(op, fields, ("stock_where", "ours_where", "off", "calls"))
        off, calls = fields.get("off"), fields.get("calls")
        lists = fields.get("stock_where", []), fields.get("ours_where", [])
        decides = type(off) is str and off if "off" in fields else "stock_where" in fields
        if decides and all(type(each) is list and set(map(type, each)) <= {str} for each in lists):
            try:
                stock, ours = (tuple(map(Rule.parse, each)) for each in lists)
            except ProfileError as error:
                raise ProfileError(f"in {op}, {error}") from None
            return Edges(stock, ours, off, calls if type(calls) is int else 0)
    raise ProfileError(f'{op} must have either a list of rules in "stock_where", or "off": "why"')


def _as_json(edges: Edges) -> dict[str, Any]:
    fields: dict[str, Any] = {"off": edges.off} if edges.off else {}
    if edges.stock_where or not edges.off:
        fields |= {"calls": edges.calls, "stock_where": list(map(str, edges.stock_where))}
    return fields | {"ours_where": list(map(str, edges.ours_where))} if edges.ours_where else fields
