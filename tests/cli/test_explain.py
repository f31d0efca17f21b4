import pytest

from dsl_kernels.policy import topk

CALL = {"op": "topk", "shape": [2048, 4096], "k": 64, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    "words",
    [
        "--shape 2048,4096 --k 64 --dtype bf16",
        "--shape 2048x4096 -k 64 --dtype bfloat16 --arch sm_90",
        "--shape=2048,4096 --k=64 --dtype=torch.bfloat16 --arch sm90",
        "--arch SM_90a --shape 2048 4096 --k 64 --dtype BF16 --sorted --dim -1",
        "--shape (2048, 4096) --arch 9.0 --k 64 --dtype bf16 --largest True --strides null",
    ],
)
def test_every_spelling_gets_the_same_answer_with_no_gpu(cli, cold, no_gpu, words):
    assert cli("explain topk --json", words).json == {
        "call": CALL,
        "arch": "sm_90a",
        "route": "jit",
        "kernel": str(topk.decide(topk.TopKCall((2048, 4096), 64, "bfloat16"), "sm_90a")),
        "reason": "the kernel will be compiled on first use",
    }
    assert not cold.exists()


@pytest.mark.parametrize("words", ["--no-largest", "--largest false", "--largest=0"])
def test_a_flag_can_be_turned_off(cli, words):
    answer = cli("explain topk --json --arch 9.0 --shape 8,4096 --k 64", words).json
    assert answer["call"]["largest"] is False


@pytest.mark.parametrize(
    "line", ["explain topk --help", "explain -h topk", "explain topk --k 4 -h"]
)
def test_help_lists_the_ops_own_options(cli, line):
    result = cli(line)
    rows = {" ".join(row.split()) for row in result.out.splitlines()}
    assert result.status == 0 and "--arch ARCH" in result.out
    assert rows >= {
        "--shape a list [required]",
        '--dtype a string [default: "float32"]',
        "--largest, --no-largest true or false [default: true]",
    }


@pytest.mark.parametrize(
    ("shape", "cause"),
    [([2] * 200_000, "has 200,000 dimensions"), ([10**4000] * 1000, "does not fit in 64 bits")],
    ids=["long", "wide"],
)
@pytest.mark.parametrize("op", [CALL, {"op": "copy_into", "dtype": "float32"}])
def test_a_shape_that_no_tensor_has_is_refused(cli, workload, op, shape, cause):
    result = cli("explain --arch 9.0 --workload", workload(op | {"shape": shape}))
    assert result.status == 2 and "entry 1" in result.err and cause in result.err


def test_a_training_call_names_its_backward(cli, cold):
    sizes = "--heads 16 --q-len 4096 --kv-len 4096 --head-dim 128 --mask-dtype bool"
    answer = cli("explain attention --gradients qv --arch sm_90 --json", sizes).json
    assert answer["route"] == answer["backward"]["route"] == "jit"
    assert "attention_backward" in answer["backward"]["kernel"]
    assert "gradients=qv" in answer["backward"]["kernel"]


def test_a_declined_call_gets_its_reason(cli):
    result = cli("explain topk --shape 8,4096 --k 64 --dtype double --arch 9.0")
    assert result.status == 0
    assert "route   stock\n" in result.out and "not float64" in result.out


def test_an_untested_gpu_says_how_to_opt_in(cli, monkeypatch):
    line = "explain topk --shape 2048,4096 --k 64 --arch 8.6 --json"
    assert "DSL_KERNELS_EXTRA_ARCHS=sm_86" in cli(line).json["reason"]
    monkeypatch.setenv("DSL_KERNELS_EXTRA_ARCHS", "sm_86")
    assert cli(line).json["route"] == "jit"


def test_a_workload_is_explained_call_by_call(cli, workload):
    path = workload(CALL, {"op": "shrink", "n": 0}, {"op": "shrink", "n": 20})
    answers = cli("explain --import hostop --arch 10.0 --json --workload", path).json
    assert [(answer["arch"], answer["route"]) for answer in answers] == [
        ("sm_100f", "jit"),
        ("host", "stock"),
        ("host", "jit"),
    ]


@pytest.mark.parametrize(("card", "is_noted"), [("H200", True), ("nvidia-h200", False)])
def test_a_card_with_no_profile_is_pointed_out(cli, cold, monkeypatch, card, is_noted):
    monkeypatch.delenv("DSL_KERNELS_PROFILE", raising=False)
    result = cli("explain topk --shape 2048,4096 --k 64 --arch 9.0 --json --card", card)
    assert (result.status, result.json["arch"]) == (0, "sm_90a")
    assert (f"No profile is in use for the card '{card}'" in result.err) == is_noted


@pytest.mark.parametrize(
    "call",
    [
        {"op": "layer_norm", "shape": [8, 1024]},
        {"op": "rms_norm", "shape": [8, 1024]},
        {"op": "group_norm", "shape": [8, 32, 64], "groups": 4},
    ],
    ids=lambda call: call["op"],
)
def test_a_norms_gradients_must_be_its_letters(cli, cold, workload, call):
    def explain(gradients):
        path = workload(call | {"gradients": gradients})
        return cli("explain --arch sm_90 --json --workload", path)

    assert explain("wx").json[0]["call"]["gradients"] == "wx"
    for bad in "none", "X", "x,w", "qkv":
        result = explain(bad)
        message = f'entry 1 ({call["op"]}): gradients must be letters of "xwb", not {bad!r}'
        assert result.status == 2 and message in result.err
