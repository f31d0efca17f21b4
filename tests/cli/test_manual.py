"""The manual and the command agree."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from dsl_kernels import registered_ops
from dsl_kernels.cli import app
from dsl_kernels.policy.workload import read_calls

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {path.name: path.read_text() for path in (*DOCS.glob("*.md"), DOCS.parent / "README.md")}
EXAMPLE = re.compile(r"^(?:[^`|#\n]*[ /])?dsl-kernels ([a-z][^#>`\n]*)", re.MULTILINE)


def blocks(*languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return [block for page in PAGES.values() for block in re.findall(pattern, page, re.S | re.M)]


def leaves(command, words=()):
    if not hasattr(command, "commands"):
        yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaves(inner, (*words, name))


COMMANDS = dict(leaves(typer.main.get_command(app)))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_every_command_and_option_is_described(words):
    options = [name for each in COMMANDS[words].params for name in each.opts if name[:2] == "--"]
    assert [name for name in (f"`{' '.join(words)}", *options) if name not in PAGES["cli.md"]] == []


def test_every_example_is_a_valid_command_line():
    lines = EXAMPLE.findall("".join(blocks("sh", "console", "dockerfile")))
    assert len(lines) > 10
    for words in map(shlex.split, lines):
        [name] = [name for name in COMMANDS if tuple(words[: len(name)]) == name]
        COMMANDS[name].make_context(" ".join(name), words[len(name) :])


def test_the_example_of_explain_prints_what_it_shows(cli, cold):
    [example] = [block for block in blocks("console") if block in PAGES["cli.md"]]
    line, _, output = example.removeprefix("$ dsl-kernels ").partition("\n")
    assert cli(line).out == output


def test_the_example_workload_reads(tmp_path):
    [example] = [block for block in blocks("json") if block in PAGES["cache.md"]]
    (tmp_path / "job.json").write_text(example)
    kinds = {name: op.call for name, op in registered_ops().items()}
    assert [call.dtype for _, call in read_calls(tmp_path / "job.json", kinds)] == [
        "float32",
        "bfloat16",
    ]
