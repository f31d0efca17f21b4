"""A compiled kernel, the key that names it, and the bytes that the store keeps for it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

FORMAT_VERSION = 1
HOOK_NAME = "native-hook"
"""The prefix of the native hook's key. No kernel's key has it, since op names are identifiers."""
VERDICT_NAME = "card-verdict"
"""The prefix of the key of an entry that says how a kernel did in its check on a kind of card."""
_MAGIC = b"dsl-kernels-entry"


class DamagedEntry(ValueError):
    """Stored bytes are not the bytes that were written."""


@dataclass(frozen=True)
class Key:
    """A kernel's name, and the facts (such as versions) that its machine code depends on.

    The facts stay readable so that a mismatch can be explained, which a bare hash would not allow.
    """

    name: str
    facts: Mapping[str, str]

    @cached_property
    def digest(self) -> str:
        text = json.dumps([self.name, sorted(self.facts.items())])
        return hashlib.sha256(text.encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True)
class Entry:
    """Machine code: a shared library if `linked`, else an object file."""

    key: Key
    payload: bytes
    linked: bool

    def to_bytes(self) -> bytes:
        """A line with the version and checksum, a line of JSON, then the payload."""
        header = {"name": self.key.name, "facts": dict(self.key.facts), "linked": self.linked}
        body = json.dumps(header).encode() + b"\n" + self.payload
        return _first_line(body) + b"\n" + body

    @classmethod
    def from_bytes(cls, data: bytes) -> Entry:
        first_line, _, body = data.partition(b"\n")
        if not first_line.startswith(b"%s %d " % (_MAGIC, FORMAT_VERSION)):
            raise DamagedEntry(f"it is not an entry of format version {FORMAT_VERSION}")
        if first_line != _first_line(body):
            raise DamagedEntry("its checksum does not match")
        line, _, payload = body.partition(b"\n")
        try:
            header = json.loads(line)
            return cls(Key(header["name"], dict(header["facts"])), payload, header["linked"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedEntry("its header is malformed") from error


def _first_line(body: bytes) -> bytes:
    return b"%s %d %s" % (_MAGIC, FORMAT_VERSION, hashlib.sha256(body).hexdigest().encode())
