"""scripts/holdout.py, on a part of the H100's saved measurements."""

import lzma
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_every_call_is_held_out_once(tmp_path):
    head, *lines = lzma.decompress((SCRIPTS / "h100-measurements.jsonl.xz").read_bytes()).split(
        b"\n"
    )
    calls = [line for line in lines if b'"minimum_forward"' in line][:42]
    (saved := tmp_path / "saved.jsonl").write_bytes(b"\n".join([head, *calls]))
    table = subprocess.check_output([sys.executable, SCRIPTS / "holdout.py", saved], text=True)
    header, own, total = (line.split() for line in table.splitlines())
    figures = dict(zip(header, own, strict=True))
    assert figures["op"] == "minimum_backward" and own[1:] == total[1:]
    assert int(figures["routed"]) + int(figures["declined"]) == 42
