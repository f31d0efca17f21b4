"""Cards of several kinds in one host, and Hopper as a stand-in. The driver's answers are mocked."""

import json
import multiprocessing
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from triton import knobs

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.cache import BundleError, Entry
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.ops import host
from dsl_kernels.policy import cards
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import file_name
from dsl_kernels.runtime import settings
from dsl_kernels.runtime.dispatch import devices, switches
from dsl_kernels.runtime.dispatch.checking import comparing, verdicts
from dsl_kernels.runtime.resolving import keys, layers
from dsl_kernels.runtime.resolving.prewarm import prewarm

GPUS = [
    ("NVIDIA H100 80GB HBM3", (9, 0), 132, 227),
    ("NVIDIA B200", (10, 0), 148, 227),
    ("NVIDIA GB200", (10, 0), 152, 227),
    ("NVIDIA A40", (8, 6), 84, 99),
    ("NVIDIA A10", (8, 6), 72, 99),
    ("Tesla V100", (7, 0), 80, 96),
    ("NVIDIA B200", (10, 0), 148, 227),
]
TOPK = dsl_kernels.registered_ops()["topk"]


def forget_cards():
    for function in devices.card_at, devices._capability, host.gpu, settings.stand_in:
        function.cache_clear()
    verdicts._known.clear()


@pytest.fixture
def inputs(cold, monkeypatch):
    """A fake tensor on each of `GPUS`."""
    with FakeTensorMode():
        made = [torch.empty(256, 4096, device=f"cuda:{index}") for index in range(len(GPUS))]

    def properties(index):
        name, _, count, kib = GPUS[index]
        return SimpleNamespace(
            name=name, multi_processor_count=count, shared_memory_per_block_optin=kib << 10
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(GPUS))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: GPUS[index][1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(layers, "resolve_all", lambda *_: layers.Found("jit", print))
    monkeypatch.delenv(settings.STAND_IN, raising=False)
    monkeypatch.delenv(settings.NO_CHECKS, raising=False)
    forget_cards()
    yield made
    forget_cards()


@pytest.fixture
def checked(monkeypatch):
    """The devices on which a check was asked for. The GB200 fails it."""
    asked = []

    def ask(subject, call, device, may_compile):
        asked.append(device.index)
        return verdicts.Verdict("failed" if "GB200" in subject.card.name else "passed", "wrong")

    monkeypatch.setattr(verdicts, "_ask", ask)
    return asked


@pytest.fixture
def stand_in(monkeypatch):
    def use(text):
        monkeypatch.setenv(settings.STAND_IN, text)
        forget_cards()

    yield use
    forget_cards()


def arch_serving(x):
    route = switches.router_of(TOPK).find((x, 64), {})[1]
    return route.spec.arch if route.launch else None


def test_each_kind_of_card_has_its_own_kernel_profile_and_verdict(inputs, checked, cold):
    (cold / "profiles").mkdir(mode=0o700, parents=True)
    cold.chmod(0o700)
    tuned = {"version": 1, "card": "NVIDIA A40", "ops": {"topk": {"stock_where": []}}}
    (cold / "profiles" / file_name("NVIDIA A40")).write_text(json.dumps(tuned))
    expected = ["sm_90a", "sm_100f", None, "sm_86", None, None, "sm_100f"]
    assert [arch_serving(x) for x in inputs * 2] == expected * 2
    assert checked == [1, 2, 3]
    reasons = [cutedsl.explain(torch.topk, inputs[index], 64).reason for index in (2, 4, 5)]
    for reason, words in zip(reasons, ["failed its check", "untested", "no kernels"], strict=True):
        assert words in reason
    assert [each.index for each in devices.one_of_each_kind().values()] == [0, 1, 2, 3, 4]


def test_each_built_in_kernel_has_a_key_for_its_verdict():
    card, environment = Card("sm_100f", "NVIDIA B200"), settings.Environment.read()
    ops = [op for op in dsl_kernels.registered_ops().values() if op.device == "cuda"]
    specs = [spec for op in ops for spec in op.specs(card)[:1]]
    found = {verdicts._key(verdicts.Subject(spec, card, environment)) for spec in specs}
    assert len(found) == len(specs) > 40


@pytest.mark.parametrize(
    ("free", "outcome", "stays", "allowed"),
    [(20, "passed", True, [1]), (1, "passed", False, [0.5]), (0.2, "refused", False, [])],
)
def test_the_checker_leaves_the_gpus_memory_to_the_job(
    inputs, monkeypatch, free, outcome, stays, allowed
):
    fractions, device = [], inputs[1].device
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (int(free * 2**30), 32 * 2**30))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    monkeypatch.setattr(comparing, "_check", lambda *_: verdicts.Answer("passed"))
    monkeypatch.setattr(comparing, "IDLE_SECONDS", 0 if stays else 3600)
    ours, theirs = multiprocessing.Pipe()
    ours.send(
        verdicts.Request("", TOPK.specs("sm_100f")[0], devices.card(device), device, None, True)
    )
    comparing.serve(theirs)
    _, answer = ours.recv(), ours.recv()
    assert (answer.outcome, answer.stays) == (outcome, stays)
    assert [32 * each for each in fractions] == allowed


def test_the_jobs_own_call_is_tried_first_unless_it_is_large():
    card = Card("sm_100f")
    small, large = (TOPK.call((rows, 4096), 64) for rows in (16, 1 << 20))
    spec = TOPK.decide(small, card)
    assert comparing.cases_for(spec, card, small)[0][0] == small
    assert large not in [
        call for call, _ in comparing.cases_for(spec, card, large)[: comparing.CASES]
    ]


def test_a_traced_call_is_judged_for_the_card_that_it_is_on(inputs):
    assert devices.card_at(3, "sm_90a") == Card("sm_86", "NVIDIA A40")


@pytest.mark.parametrize(
    ("text", "arch", "name", "sizes"),
    [
        ("SM89", "sm_89", "sm_89", (132, 99 << 10)),
        ("l4", "sm_89", "NVIDIA L4", (58, 99 << 10)),
        ("A100", "sm_80", "NVIDIA A100-SXM4-80GB", (108, 163 << 10)),
        ("RTX 5090", "sm_120a", "NVIDIA GeForce RTX 5090", (132, 99 << 10)),
    ],
)
def test_hopper_stands_in_with_the_other_cards_arch_and_limits(
    inputs, checked, stand_in, text, arch, name, sizes
):
    stand_in(text)
    card = devices.card(inputs[0].device)
    assert (card.arch, card.name, card.gpu) == (arch, f"{GPUS[0][0]} as {name}", sizes)
    assert host.gpu(inputs[0].device) == sizes
    assert [arch_serving(x) for x in inputs[:4]] == [arch, None, None, None] and checked == [0]
    assert settings.compiled_for(arch) == "sm_90"


@pytest.mark.parametrize("text", ["volta", "RTX", "H200", "host"])
def test_a_card_that_cannot_be_stood_in_for_is_ignored(stand_in, warned, text):
    stand_in(text)
    assert settings.stand_in() is None and settings.compiled_for("sm_89") == "sm_89"
    (warning,) = warned()
    assert settings.STAND_IN in warning and text in warning


def test_a_stand_ins_kernels_are_never_taken_for_the_real_cards(stand_in, tmp_path):
    spec, found = TOPK.specs("sm_89")[0], []
    for text in "", "sm_89":
        stand_in(text)
        found.append(keys.key(TOPK, spec))
    assert found[0].digest != found[1].digest
    for built, wanted in found, found[::-1]:
        bundle = write_bundle(tmp_path / "bundle", [Entry(built, b"code", linked=True)])
        with pytest.raises(BundleError, match="for a stand-in"):
            bundle.get(wanted)


def test_every_known_card_can_be_named_in_full():
    for arch, (_, names) in cards._KNOWN.items():
        assert [cards.parse(name) for name in names] == [Card(arch, name) for name in names]


@pytest.mark.parametrize(("arch", "has_clusters_and_pdl"), [("sm_89", False), ("sm_120a", True)])
def test_a_stand_in_runs_hoppers_code_with_the_other_cards_features(
    stand_in, tmp_path, arch, has_clusters_and_pdl
):
    stand_in(arch)
    (built,) = prewarm(dsl_kernels.registered_ops()["rms_norm"].specs(arch)[:1], jobs=1)
    library, cubin = built.entry.payload, tmp_path / "cubin"
    cubin.write_bytes(library[library.index(b"\x7fELF", 1) :])
    sass = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    assert set(re.findall(r"code for (\w+)", sass)) == {"sm_90"}
    assert ["UCGABAR" in sass, "ACQBULK" in sass] == [has_clusters_and_pdl] * 2
