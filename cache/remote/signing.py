"""The bytes that a remote keeps for an entry: a line with a signature, then the entry."""

from __future__ import annotations

import hmac

from dsl_kernels.cache.entry import DamagedEntry, Entry, Key

FORMAT_VERSION = 1
_PREFIX = b"dsl-kernels-signed %d " % FORMAT_VERSION


def sign(entry: Entry, secret: bytes) -> bytes:
    body = entry.to_bytes()
    return _first_line(entry.key, body, secret) + b"\n" + body


def verify(data: bytes, key: Key, secret: bytes) -> Entry:
    """The entry, if it was signed for `key` with `secret`. Nothing is parsed before that check."""
    first_line, _, body = data.partition(b"\n")
    if not first_line.startswith(_PREFIX):
        raise DamagedEntry(f"it has no signature of format version {FORMAT_VERSION}")
    if not hmac.compare_digest(first_line, _first_line(key, body, secret)):
        raise DamagedEntry("it was altered, renamed or signed with another key")
    return Entry.from_bytes(body)


def _first_line(key: Key, body: bytes, secret: bytes) -> bytes:
    # The signature covers the requested key, so a valid entry under another name fails too.
    message = _PREFIX + key.digest.encode() + b"\n" + body
    return _PREFIX + hmac.digest(secret, message, "sha256").hex().encode()
