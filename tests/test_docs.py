"""Every `python` block of the README and the manual runs.

A page's blocks run in order as one script, in a new process and an empty folder. A page whose code
says `cuda` needs a GPU, and one of our kernels must serve it. A block that is a whole file of
`examples/` is imported from there. To show code that is not meant to run, fence it as `py`.
"""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

import jobs
import pytest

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


def script_of(page):
    """A page's code, each line at its number in the page, so that tracebacks point there."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code = textwrap.dedent(block[2])
        if file := EXAMPLES.get(code):
            code = f"import sys; sys.path += [{str(file.parent)!r}]; from {file.stem} import *\n"
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + code
    return script


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {page.name: script for page in PAGES if (script := script_of(page))}
GPU_PAGES = [page for page, script in SCRIPTS.items() if "cuda" in script]


def start(page, folder):
    script = folder / f"{page}.py"
    script.write_text(SCRIPTS[page])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return jobs.start("-c", RUN, script)


@pytest.mark.parametrize("page", [page for page in SCRIPTS if page not in GPU_PAGES])
def test_a_page_runs(page, tmp_path):
    assert jobs.finish(start(page, tmp_path)).report["failures"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("page", GPU_PAGES)
def test_a_page_runs_our_kernels(page, tmp_path):
    stats = jobs.finish(start(page, tmp_path)).report
    assert stats["failures"] == 0
    assert any(routes["jit"] for routes in stats["calls"].values()), stats["reasons"]


@pytest.mark.parametrize("page", GPU_PAGES)
def test_a_page_for_the_gpu_is_valid_python(page):
    assert compile(SCRIPTS[page], page, "exec").co_names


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
