"""A remote's URL, as it is used and as it is shown."""

from __future__ import annotations

import os
import re

_SCHEME = re.compile(r"(?:\w+::)*[\w+.-]+://")
_SCHEME_WITHOUT_SLASHES = re.compile(r"[A-Za-z][\w+.-]*:")
_FRAGMENT_AFTER_PATH = re.compile(r"(?:\w+::)*https?://[^?#]*#")


def is_mistyped(url: str) -> bool:
    """Whether it starts like `s3:/bucket`, which `pathlib` makes of a URL, and is not a folder."""
    return bool(_SCHEME_WITHOUT_SLASHES.match(url)) and not _SCHEME.match(url)


def hides_file_names(url: str) -> bool:
    """Whether `child` would put a file's name in a `#fragment`, which HTTP does not send."""
    return bool(_FRAGMENT_AFTER_PATH.match(url))


def anchored(url: str, folder: str) -> str:
    """`url`, or if it is a plain path, that path expanded and resolved against `folder`."""
    if _SCHEME.match(url):
        return url
    return os.path.join(folder, os.path.expandvars(os.path.expanduser(url)))


def child(root: str, name: str) -> str:
    """The file `name` under `root`. A query, which may hold an access token, stays at the end."""
    path, mark, query = root.partition("?") if _SCHEME.match(root) else (root, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def redacted(url: str) -> str:
    """`url` without its user, password, query and fragment.

    A URL parser would mistake a password with an unescaped `/`, `?` or `#` for a host or a path,
    and show it. So this drops everything before the last `@` and everything after the first `?` or
    `#`, even if the two overlap.
    """
    if url.startswith("/") and "://" not in url:
        return url
    scheme = match[0] if (match := _SCHEME.match(url)) else ""
    start = max(len(scheme), url.rfind("@") + 1)
    end = match.start() if (match := re.search("[?#]", url)) else len(url)
    return scheme + url[start:end]
