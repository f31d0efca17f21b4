"""`dsl-kernels package`. `tests/runtime/test_packages.py` runs what it makes."""

import zipfile
from pathlib import Path

import hostscan  # noqa: F401
import pytest
import torch

from dsl_kernels.runtime import compat


class Scan(torch.nn.Module):
    def forward(self, x):
        return x.cummax(1).values


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = ({1: torch.export.Dim("length")},)
    program = torch.export.export(Scan(), (torch.ones(3, 5),), dynamic_shapes=sizes)
    torch.export.save(program, "program.pt2")
    return tmp_path / "program.pt2"


def test_it_lists_the_kernels_and_what_a_host_needs(cli, saved, monkeypatch):
    monkeypatch.setattr(compat, "compile_package", lambda _, path, __: Path(path).write_text("x"))
    *lines, needs = cli("package program.pt2 --out model.pt2").out.splitlines()
    assert lines == [
        "scan, 1 call:",
        "  scan[float32,host]",
        "  stock for some sizes: needs 1 to 1000 elements of float32",
        "Wrote model.pt2 (1 B).",
    ]
    assert needs.startswith("It needs nvidia-cutlass-dsl 4.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pt2 --out model.pt2", "there is no file absent.pt2"),
        ("notes.pt2 --out model.pt2", "notes.pt2 is not a file from torch.export.save"),
        ("weights.pt --out model.pt2", "weights.pt is not a file from torch.export.save"),
        ("broken.pt2 --out model.pt2", "cannot read broken.pt2 as a file from torch.export.save"),
        ("program.pt2 --out ./program.pt2", "names the program itself"),
        ("program.pt2 --out model.zip", "ends in .pt2"),
        ("program.pt2 --out model.pt2 --op sort", "and not 'sort'"),
        ("program.pt2 --out model.pt2 --jobs 0", "--jobs must be 1 or more"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(cli, saved, arguments, message):
    Path("notes.pt2").write_text("not an archive")
    torch.save(torch.ones(1), "weights.pt")
    with zipfile.ZipFile("broken.pt2", "w") as archive:
        archive.writestr("broken/models/model.json", "{")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("package", arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
