"""What a job and its transfer process say to each other. Each request has a socket of its own."""

from __future__ import annotations

import base64
import json
from typing import NamedTuple

# An answer's first byte. The file's bytes follow DONE, and the cause follows FAILED.
DONE, ABSENT, FAILED = b"+", b"-", b"!"


class Request(NamedTuple):
    """A request to write `data` to the file `name` under `url`, or to read it if `data` is None."""

    url: str
    name: str
    data: bytes | None = None

    def to_bytes(self) -> bytes:
        """Encodes as JSON, so that a request truncated by a dying job fails to parse."""
        text = None if self.data is None else base64.b64encode(self.data).decode()
        return json.dumps([self.url, self.name, text]).encode()

    @classmethod
    def from_bytes(cls, message: bytes) -> Request:
        url, name, text = json.loads(message)
        return cls(url, name, None if text is None else base64.b64decode(text))
