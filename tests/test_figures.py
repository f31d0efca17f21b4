"""The tables of the README and the manual are those that docs/results.json gives."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = "README.md", "docs/benchmarks.md", "docs/results.json", "scripts/figures.py"
CASE = {"op": "copy_into", "name": "transpose", "shape": "8 x 8", "ours_us": 2, "stock_us": 2468}


@pytest.fixture
def update(tmp_path):
    """Runs the script on a copy of the pages, and returns its errors and the files it changed."""
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def update(*runs):
        paths = [tmp_path / f"{i}.json" for i in range(len(runs))]
        for path, run in zip(paths, runs, strict=True):
            path.write_text(json.dumps(run))
        command = [sys.executable, tmp_path / "scripts/figures.py", *paths]
        errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
        texts = {name: (tmp_path / name).read_text() for name in FILES}
        return errors, {name: t for name, t in texts.items() if t != (ROOT / name).read_text()}

    return update


def test_the_pages_are_up_to_date(update):
    assert update() == ("", {})


def test_a_new_run_replaces_its_figures_and_moves_the_mean(update):
    errors, changed = update({"results": [CASE]})
    assert not errors and "| Strided copies | 4 | 15.1x |" in changed["docs/benchmarks.md"]
    (row,) = [
        line for line in changed["docs/benchmarks.md"].splitlines() if "| transpose |" in line
    ]
    assert row == "| transpose | 8 x 8 | float32 | 2.0 | 2,468.0 | 179.0 | 1234.0x |"


def test_a_new_run_moves_the_headline(update):
    job = {"op": "generation", "name": "Llama-3-8B,1,512", "stock_ms": 30, "fused_ms": 4}
    errors, changed = update({"results": [job]})
    assert not errors and "with Llama-3-8B | 30.0 | 4.00 | 7.5x |" in changed["README.md"]


@pytest.mark.parametrize("group", ["fine-tuning", "hybrid", "mixtures", "compiled", "masked"])
def test_a_new_job_gets_a_row(update, group):
    job = {"op": group, "name": "new", "title": "A new job", "stock_ms": 30, "fused_ms": 4}
    errors, changed = update({"results": [job]})
    assert not errors and "| A new job | 30.0 |" in changed["docs/benchmarks.md"]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"device": "NVIDIA H200", "results": [CASE]}, "its device is NVIDIA H200"),
        ({"results": [CASE | {"correct": False}]}, "was wrong"),
        ({"results": [CASE | {"route": "stock"}]}, "served by stock"),
        ({}, "cannot use"),
    ],
)
def test_a_run_that_does_not_belong_changes_nothing(update, run, message):
    errors, changed = update({"results": [CASE]}, run)
    assert message in errors and not changed
