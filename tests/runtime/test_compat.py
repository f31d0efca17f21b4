"""PyTorch may drop any of its private names."""

import ast
import re
from pathlib import Path

import jobs
import pytest
import torch

import dsl_kernels
from dsl_kernels.runtime import compat, lookup

dsl_kernels.registered_ops()  # Some names are looked up as their users are imported.
PACKAGE = Path(dsl_kernels.__file__).parent


def private_names(file):
    """The dotted names in a file that start at something from torch, and have a private part."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    names = list(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.append(f"{imported.get(first)}.{rest}")
    return [name for name in names if re.match(r"torch(\.\w+)*\._(?!_)", name)]


def test_private_names_stand_only_in_the_compatibility_module():
    found = {file.name: names for file in PACKAGE.rglob("*.py") if (names := private_names(file))}
    assert set(found.pop("compat.py")) <= compat.found.keys()
    assert found == {}


@pytest.mark.skipif(not torch.version.cuda, reason="a build for the CPU lacks CUDA's names")
def test_this_release_has_every_name():
    assert [name for name, is_there in compat.found.items() if not is_there] == []
    assert [feature.missing for feature in compat.features if feature.missing] == []


@pytest.fixture(scope="module")
def outcomes(entries):
    """By name, what a job saw on a PyTorch without it."""
    job = jobs.start("-m", "without_names", *compat.found, CUDA_VISIBLE_DEVICES="")
    return dict(zip(compat.found, jobs.finish(job).reports, strict=True))


@pytest.mark.parametrize("name", compat.found)
def test_without_a_name_results_are_right_and_any_loss_is_explained(outcomes, name):
    outcome = outcomes[name]
    assert outcome["error"] is None
    lost = set(outcome["lost"])
    assert outcome["hooked"] == lost.isdisjoint(["KERNELS", "HOOKS"])
    assert outcome["direct"] == ("KERNELS" not in lost)
    assert bool(outcome["warnings"]) == bool(lost)
    assert len(outcome["warnings"]) <= len(lost)
    told = [*outcome["warnings"], outcome["doctor"], *outcome["refusals"]]
    assert all(name in message for message in told)
    assert bool(outcome["refusals"]) >= (not outcome["hooked"])


def test_a_name_costs_only_the_routing_that_needs_it(outcomes):
    assert outcomes["torch._C._data_address"]["lost"] == []
    assert outcomes["torch._C._dynamo.eval_frame.set_code_exec_strategy"]["lost"] == ["HOOKS"]
    assert outcomes["torch._fused_sdp_choice"]["lost"] == ["SDPA_BACKENDS"]


def test_a_function_with_other_parameters_counts_as_missing(monkeypatch):
    monkeypatch.setattr(lookup, "features", [])
    monkeypatch.setattr(lookup, "found", {})
    feature = compat.Feature("to test")
    feature.need_parameters("torch.save", "obj, f")
    assert feature.obstacle() is None
    feature.need_parameters("torch.save", "obj, path")
    assert "has no torch.save(obj, path), which" in feature.obstacle().reason
