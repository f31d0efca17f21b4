"""A program that imports a module by its name in an earlier release keeps working."""

import subprocess
import sys

from dsl_kernels.runtime.resolving import sources


def test_an_old_name_gives_the_module_itself():
    job = """
from importlib import import_module
from dsl_kernels.policy.expression_text import parse, write
from dsl_kernels.runtime import explain
from dsl_kernels.runtime.moved import NEW_NAMES

assert write(parse("le(kv,q)")) == "le(kv,q)"
assert explain.__name__ == "dsl_kernels.runtime.reporting.explain"
for old, new in NEW_NAMES.items():
    assert import_module(old) is import_module(new) and import_module(new).__spec__.name == new
"""
    subprocess.run([sys.executable, "-c", job], check=True)


def test_a_kernels_key_covers_a_module_that_it_imports_by_an_old_name(tmp_path, monkeypatch):
    (tmp_path / "old_builder.py").write_text("from dsl_kernels.policy.topk_plan import Plan")
    monkeypatch.syspath_prepend(tmp_path)
    assert "dsl_kernels.policy.topk.plan" in sources.dependencies("old_builder:build")
