"""Every `python` block of the README and the manual runs.

A block that starts with `import torch` begins a script, and the page's later blocks continue it.
Each script runs in a new process and an empty folder. One that says `cuda` needs a GPU, and one of
our kernels must serve it. A block that is a whole file of `examples/` is imported from there. To
show code that is not meant to run, fence it as `py`.
"""

import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jobs
import pytest

from dsl_kernels import registered_ops

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
EXAMPLES = {path.read_text(): path for path in (ROOT / "examples").rglob("*.py")}
RUN = """
import contextlib, json, runpy, sys
with contextlib.redirect_stdout(sys.stderr):
    runpy.run_path(sys.argv[1], run_name="__main__")
from dsl_kernels import cutedsl
print(json.dumps(cutedsl.stats()))
"""


def scripts_of(page):
    """By where it begins, each script. A line keeps its number, so that tracebacks point there."""
    text, scripts, folders = page.read_text(), {}, []
    for block in BLOCK.finditer(text):
        code, line = textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
        if file := EXAMPLES.get(code):
            folders.append(str(file.parent))
            code = f"from {file.stem} import *\n"
        if not scripts or code.startswith("import torch\n"):
            name = f"{page.name}:{line}"
            scripts[name] = f"import sys; sys.path += {folders}"
        scripts[name] += "\n" * (line - scripts[name].count("\n")) + code
    return scripts


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {name: script for page in PAGES for name, script in scripts_of(page).items()}
GPU_SCRIPTS = [name for name, script in SCRIPTS.items() if "cuda" in script]


def run(name, folder):
    script = folder / f"{name.partition(':')[0]}.py"
    script.write_text(SCRIPTS[name])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return jobs.finish(jobs.start("-c", RUN, script)).report


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in GPU_SCRIPTS])
def test_a_script_runs(name, tmp_path):
    assert run(name, tmp_path)["failures"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_SCRIPTS)
def test_a_script_runs_our_kernels(name, tmp_path):
    stats = run(name, tmp_path)
    assert stats["failures"] == 0
    assert any(routes["jit"] for routes in stats["calls"].values()), stats["reasons"]


@pytest.mark.parametrize("name", GPU_SCRIPTS)
def test_a_script_for_the_gpu_defines_the_names_that_it_uses(name):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    check = subprocess.run(command, input=SCRIPTS[name], capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr


@pytest.mark.parametrize("module", ["dsl_kernels", "dsl_kernels.cutedsl"])
def test_the_api_page_has_every_name_and_signature(module):
    module, page = importlib.import_module(module), (ROOT / "docs" / "api.md").read_text()
    for name in set(module.__all__) - {"cutedsl"}:
        signature = ""
        if inspect.isfunction(value := getattr(module, name)):
            parameters = inspect.signature(value).parameters.values()
            signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert f"`{name}{signature}`" in page


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_reference_names_every_op():
    page = (ROOT / "docs" / "ops.md").read_text()
    built_in = [
        name for name, op in registered_ops().items() if op.builder.startswith("dsl_kernels.")
    ]
    forwards = {name.removesuffix("_backward") for name in built_in}
    assert [name for name in forwards if not re.search(f"`{name}(_backward)?`", page)] == []
