"""The measurements that `tune --from` reads, and the profiles that it writes over."""

import json
import sys

import pytest

from dsl_kernels.bench.tuning import judging
from dsl_kernels.runtime.dispatch import profiles

HEAD = {"version": 1, "card": "Some Card", "arch": "sm_90a", "made_with": {}}
CALL = {"shape": [2048, 4096], "k": 64, "dtype": "float32"}
MASKED = {"heads": 8, "q_len": 512, "kv_len": 512, "head_dim": 64, "mask_dtype": "float32"}
GAIN = {"op": "topk", "call": CALL, "ours": [10.0, 5.0], "stock": [40.0, 5.0]}


@pytest.fixture
def tune(cli, cold, tmp_path):
    def run(*lines, head=HEAD, out=None, op=None):
        path = tmp_path / "saved.jsonl"
        path.write_text("".join(f"{line and json.dumps(line)}\n" for line in (head, *lines)))
        options = *(["--out", out] if out else []), *(["--op", op] if op else [])
        return cli("tune --json --from", path, *options)

    return run


def profile_text(card, **ops):
    return json.dumps({"version": 1, "card": card, "ops": ops})


def test_an_ops_name_selects_the_ops_that_are_enabled_with_it(tune):
    names, call = ["softmax", "softmax_backward"], {"shape": [2048, 4096]}
    lines = [GAIN | {"op": name, "call": call | {"dtype": "bfloat16"}} for name in names]
    assert [each["op"] for each in tune(GAIN, *lines, op="softmax").json["ops"]] == names


def test_blank_lines_are_skipped(tune):
    (found,) = tune("", GAIN, "", GAIN, "").json["ops"]
    assert (found["routed"], found["mean"], found["saved_us"]) == (2, pytest.approx(4), 60)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GAIN | {"stock": [40.0, float("inf")]}, "finite number"),
        (GAIN | {"ours": [True, 5]}, "finite number"),
        (GAIN | {"ours": "95"}, "two times"),
        (GAIN | {"fault": None}, "two times"),
        (HEAD, "give each its own --from"),
    ],
)
def test_a_line_that_would_be_misread_is_named(tune, cold, line, cause):
    result = tune(GAIN, line)
    assert result.status == 2 and "line 3" in result.err and cause in result.err
    assert not cold.exists()


def test_an_unknown_arch_is_refused(tune):
    result = tune(GAIN, head=HEAD | {"arch": "hopper"})
    assert result.status == 2 and "line 1" in result.err and "unknown arch" in result.err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"op": "TopK"}, "the unknown op 'TopK'"),
        ({"call": CALL | {"k": 0}}, "k is 0"),
        ({"call": CALL | {"dtype": "complex64"}}, "not complex64"),
        ({"op": "attention", "call": MASKED}, "no rule applies"),
    ],
)
def test_a_call_that_no_kernel_serves_is_left_out_with_a_warning(tune, caplog, change, cause):
    (found,) = tune(GAIN | change, GAIN, GAIN | change).json["ops"]
    assert (found["routed"], found["declined"]) == (1, 0)
    (warning,) = caplog.messages
    assert "Leaving out 2 of the calls" in warning and cause in warning


def test_a_half_edited_profile_in_the_cache_is_not_replaced(tune, cold):
    (cold / "profiles").mkdir(parents=True)
    text = profile_text("Some Card", sort={"off": "it was wrong"}) + ","
    (path := cold / "profiles" / "some-card.json").write_text(text)
    result = tune(GAIN)
    assert result.status == 2 and f"{path} is not a profile, and will not" in result.err
    assert path.read_text() == text


def test_the_rules_of_another_card_are_not_taken_for_this_one(tune, tmp_path):
    text = profile_text("Other Card", sort={"stock_where": []})
    (path := tmp_path / "other.json").write_text(text)
    result = tune(GAIN, out=path)
    assert result.status == 2 and "is the profile for Other Card" in result.err
    assert path.read_text() == text

    copy = path.rename(tmp_path / "some-card.json")  # Under this name, jobs already use it.
    assert tune(GAIN, out=copy).status == 0
    assert set(profiles.read(copy).ops) == {"sort", "topk"}


def test_a_profile_is_written_through_its_link(tune, tmp_path):
    (kept := tmp_path / "kept.json").write_text(profile_text("Some Card"))
    (link := tmp_path / "link.json").symlink_to(kept)
    assert tune(GAIN, out=link).status == 0
    assert link.is_symlink() and list(profiles.read(kept).ops) == ["topk"]


def test_each_op_is_announced_before_it_is_fitted(tune, monkeypatch):
    def fitted(found, *arguments, fit=judging.fitted):
        print("(fits)", file=sys.stderr)
        return fit(found, *arguments)

    monkeypatch.setattr(judging, "fitted", fitted)
    result = tune(GAIN, GAIN | {"op": "sort", "call": {"shape": [2048, 4096]}}, GAIN)
    assert [each["op"] for each in result.json["ops"]] == ["topk", "sort"]
    assert result.err.splitlines() == [
        "[1/2] Fitting topk to 2 calls",
        "(fits)",
        "[2/2] Fitting sort to 1 call",
        "(fits)",
    ]
