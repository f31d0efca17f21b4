"""Help, and what bad input gets."""

import subprocess
import sys

import pytest
import typer

from dsl_kernels.cli import app


def command_lines(command, words=""):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, f"{words} {name}")


@pytest.mark.parametrize("words", list(command_lines(typer.main.get_command(app))))
def test_help_fits_80_columns_and_is_not_cut(cli, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli(words, "--help")
    lines = result.out.splitlines()
    assert result.status == 0 and lines[0].startswith(f"Usage: dsl-kernels{words}")
    assert max(map(len, lines)) <= 80
    assert not any(line.endswith("...") for line in lines[1:])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prewarm --arch sm_75", "'sm_75'; the valid ones are sm_90a, sm_100f, sm_80"),
        ("prewarm --op top", "unknown op 'top'; the valid ones are"),
        ("prewarm --op topk --arch 9.0 --dtype bfloat", "are float32, bfloat16, float16"),
        ("prewarm --op topk --arch 9.0 --dtype int8", "are float32, bfloat16, float16"),
        ("prewarm --op topk", "no supported GPU is visible, so give --arch: sm_90a"),
        ("prewarm --arch 9.0 --jobs 0", "--jobs must be 1 or more"),
        ("prewarm --jobs many", "--jobs"),
        ("prewarm --colour", "--colour"),
        ("prewarm --import nowhere", "cannot import nowhere: ModuleNotFoundError"),
        ("prewarm --workload missing.json", "missing.json cannot be read: No such file"),
        ("prewarm --workload .", "cannot be read: Is a directory"),
        ("prewarms", "The commands are prewarm, explain"),
        ("cache", "The commands are list, verify, prune, clear"),
        ("cache prune --older-than 30", "'30' is not a duration such as"),
        ("cache prune --max-size big", "'big' is not a size such as"),
        ("aot build --arch 9.0", "--out"),
        ("aot build --arch 9.0 --out .", "name a folder inside it"),
        ("aot verify missing", "missing is not a folder"),
        ("explain", "give either an op"),
        ("explain fft", "unknown op 'fft'"),
        ("explain topk", "missing --shape, --k; topk takes --shape, --k, --dtype, --dim"),
        ("explain topk 8x64", "write fields as --FIELD VALUE"),
        ("explain topk --shape 8x64 --k", "--k needs a value"),
        ("explain topk --shape 8x64 --k 4 --top 1", "unknown option --top; topk takes"),
        ("explain topk --shape 8x64 --k four", 'k must be an integer, not "four"'),
        ("prewarm --op attention --arch sm_100f", "attention has no kernels for sm_100f"),
        ("aot build --op flex_attention --arch sm_90 --out b", "give --workload FILE"),
        ("explain topk --shape wide --k 4", 'shape must be a list, not "wide"'),
        ("explain topk --shape 8x64 --k 4 --dtype tf32", "use one of float32, bfloat16"),
        ("explain topk --shape 8x64 --k 4 --arch 9.0,10.0", "one --arch"),
        ("run missing.py", "there is no script named missing.py"),
        ("run -m missing.main", "there is no module named missing.main"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, no_gpu, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    result = cli(line)
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("dsl-kernels: error: ") and result.err.count("\n") == 1
    assert message in result.err
    assert list(tmp_path.iterdir()) == []


def test_help_and_cache_upkeep_import_neither_torch_nor_the_compiler():
    code = """if True:
        import sys
        from dsl_kernels.cli import main
        assert [main(line.split()) for line in ("", "--version", "cache list")] == [0, 0, 0]
        assert not {"torch", "cutlass"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("file", "code", "cause"),
    [
        ("json.py", "", "the name json belongs to /"),
        ("sys.py", "", "the name sys belongs to Python"),
        ("a_script.py", "raise SystemExit(0)", "SystemExit: 0"),
    ],
)
def test_a_file_that_was_not_imported_is_no_success(cli, tmp_path, file, code, cause):
    (tmp_path / file).write_text(code)
    result = cli("explain topk --shape 8,64 --k 2 --import", tmp_path / file)
    assert (result.status, result.out) == (2, "")
    assert f"cannot import {tmp_path / file}: {cause}" in result.err
