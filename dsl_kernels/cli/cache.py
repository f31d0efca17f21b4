"""`dsl-kernels cache`."""

from __future__ import annotations

import functools
from datetime import datetime
from typing import Annotated

import typer

from dsl_kernels.cache import maintenance
from dsl_kernels.cache.store import Store
from dsl_kernels.cache.units import parse_duration, parse_size
from dsl_kernels.cli import options
from dsl_kernels.cli.output import counted_entries, print_json, print_table, size_text

app = typer.Typer(help="Inspect and tidy the cache of compiled kernels.", rich_markup_mode=None)


@app.command("list")
def list_entries(as_json: options.Json = False) -> None:
    """Show the cached kernels, the most recently used first."""
    store = Store.from_environment()
    entries = maintenance.contents(store)
    size = sum(entry.size for entry in entries)

    def of_kind(kind: str) -> list[dict[str, object]]:
        return [_fields(store, entry) for entry in entries if entry.kind == kind]

    if as_json:
        print_json(
            {
                "folder": store.root,
                "size": size,
                "size_limit": store.size_limit,
                "kernels": of_kind(maintenance.KERNEL),
                "hooks": of_kind(maintenance.HOOK),
                "verdicts": of_kind(maintenance.VERDICT),
            }
        )
        return
    rows = [
        (e.key.name if e.key else "(damaged)", size_text(e.size), f"{_time(e):%Y-%m-%d %H:%M}")
        for e in entries
    ]
    if rows:
        print_table([("KERNEL", "SIZE", "LAST USED"), *rows])
    usage = f"{size_text(size)} of {size_text(store.size_limit)}"
    print(f"{counted_entries(entry.kind for entry in entries)} ({usage}) in {store.root}")


@app.command()
def verify(as_json: options.Json = False) -> int:
    """Check every kernel and the database. Changes nothing."""
    entries, problems = maintenance.audit(Store.from_environment())
    if as_json:
        damaged = [{"file": file, "cause": cause} for file, cause in problems.items()]
        print_json({"ok": not problems, "checked": len(entries), "damaged": damaged})
    elif problems:
        for file, cause in problems.items():
            print(f"{file} is damaged: {cause}")
        print("Jobs mend these as they meet them, and `dsl-kernels cache prune` does so now.")
    else:
        print(f"{counted_entries(entry.kind for entry in entries)} checked, none damaged")
    return 1 if problems else 0


@app.command()
def prune(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Also remove kernels unused for this long, such as 30d."),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Also shrink the cache to this size, such as 200MB."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Remove what is damaged, and the least recently used."""
    # A bare 30 is refused: meant as days and read as seconds, it would empty the cache.
    parse_age = functools.partial(parse_duration, needs_unit=True)
    age = None if older_than is None else options.parsed(parse_age, older_than)
    size = None if max_size is None else options.parsed(parse_size, max_size)
    _report(maintenance.prune(Store.from_environment(), unused_for=age, size=size), as_json)


@app.command()
def clear(as_json: options.Json = False) -> None:
    """Remove every cached kernel. Running jobs carry on."""
    _report(maintenance.clear(Store.from_environment()), as_json)


def _fields(store: Store, entry: maintenance.Stored) -> dict[str, object]:
    return {
        "kernel": entry.key and entry.key.name,
        "file": store.path(entry.digest),
        "size": entry.size,
        "last_used": _time(entry).isoformat(timespec="seconds"),
        "linked": entry.linked,
        "facts": entry.key and entry.key.facts,
        "damage": entry.damage,
    }


def _time(entry: maintenance.Stored) -> datetime:
    return datetime.fromtimestamp(entry.last_used).astimezone()


def _report(removed: maintenance.Removed, as_json: bool) -> None:
    if as_json:
        print_json({"removed": removed.entries, "freed": removed.size})
    else:
        entries = counted_entries(removed.kinds)
        print(f"Removed {entries} ({size_text(removed.size)})")
