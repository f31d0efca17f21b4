"""A later call spends on learning and capture only what it has saved, or is sure to save."""

import gc
import itertools

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, generate

from dsl_kernels.fusion.decoding import budget, decoder, learner, survey
from dsl_kernels.fusion.decoding.learner import SHORT

PROMPT, END = 9, VOCABULARY - 1
STOCK_STEP, REPLAYED_STEP = 1.25, 0.15  # in eager steps, as the prices are


def stopping(model, tokens, **options):
    """A call that might have gone on, but whose end token comes as the last of `tokens`."""

    def end(text, scores):
        scores[:, END] = torch.inf if text.shape[1] == PROMPT + tokens - 1 else -torch.inf
        return scores

    found = generate(model, 500, eos_token_id=END, logits_processor=[end], **options)
    assert len(found.logits) == tokens


@pytest.fixture
def spent(monkeypatch):
    """The price of each piece of work that is really done, whether or not a budget knew of it."""
    prices = []

    def watch(owner, name, price):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: prices.append(price(*a)) or real(*a, **k))

    watch(learner.Learner, "recall", lambda self, plan: budget.SURVEY * (self._survey is None))
    watch(learner.Learner, "_observation", lambda *_: budget.OBSERVATION)
    watch(learner.Learner, "_check_purity", lambda *_: budget.SURVEY)
    watch(learner, "Trial", lambda *_: budget.TRIAL)
    watch(decoder, "Replay", lambda *given: budget.capture_price(given[3].share))
    return prices


@pytest.mark.parametrize("call", [generate, stopping])
@pytest.mark.parametrize("novelty", [None, "batch", "state"])
def test_no_later_call_costs_more_than_stocks(novelty, call, twins, steps, spent):
    fused, _ = twins()
    generate(fused)
    for number, tokens in enumerate([1, 2, 3, 5, 10, 18, 19, 24, 25, 66, 70, 90]):
        if novelty == "state":
            fused.requests = number
        steps(), spent.clear()
        call(fused, tokens, batch=3 + number if novelty == "batch" else 2)
        replayed, _ = steps()
        cost = sum(spent) + tokens - replayed + REPLAYED_STEP * replayed
        assert cost <= STOCK_STEP * tokens, tokens
    assert replayed


def test_the_first_call_learns_however_soon_it_ends(twins, steps, spent):
    fused, _ = twins()
    generate(fused, 4)
    steps(), spent.clear()
    generate(fused, 5)
    assert steps() == (4, []) and budget.TRIAL not in spent


@pytest.mark.parametrize("options", [{"tokens": 1}, {"tokens": 2}, {"num_beams": 2}])
def test_a_first_call_that_cannot_learn_hands_on_no_allowance(options, twins, steps, spent):
    fused, _ = twins()
    generate(fused, **options)
    steps(), spent.clear()
    generate(fused, 10)
    assert steps() == (0, [SHORT]) and budget.TRIAL not in spent
    generate(fused, 32)
    assert steps()[0] >= 28


def test_a_new_size_is_learned_at_once_only_if_the_call_cannot_stop(twins, steps):
    fused, _ = twins()
    generate(fused)
    steps()
    stopping(fused, 32, batch=3, min_new_tokens=30)
    assert steps() == (30, [])
    stopping(fused, 32, batch=4)
    assert steps() == (0, [SHORT])
    timer = transformers.MaxTimeCriteria(1e6)
    generate(fused, 32, batch=5, stopping_criteria=[timer])
    assert steps() == (0, [SHORT])


def test_a_call_that_may_stop_gets_a_dense_models_graph_at_once(twins, steps):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    fused, _ = twins("LlamaForCausalLM", torch.bfloat16, num_hidden_layers=16, **sizes)
    generate(fused)
    steps()
    stopping(fused, 32)
    assert steps() == (31, [])


def test_a_graph_of_many_launches_waits_for_savings_unless_the_call_cannot_stop(twins, steps):
    fused, _ = twins("GPT2LMHeadModel")
    generate(fused)
    steps()
    stopping(fused, 32)
    replayed, reasons = steps()
    assert 26 <= replayed < 31 and reasons == [SHORT]
    stopping(fused, 32, min_new_tokens=4)
    assert steps() == (31, [])


def test_a_size_that_the_text_is_about_to_outgrow_is_not_learned(twins, steps, spent):
    fused, _ = twins()
    generate(fused)
    steps(), spent.clear()
    generate(fused, 32, batch=1, length=1020)
    assert spent.count(budget.TRIAL) == 1 and steps() == (26, [SHORT])


def test_short_calls_that_keep_coming_are_replayed_in_the_end(twins, steps, spent):
    fused, _ = twins()
    generate(fused)
    steps(), spent.clear()
    replayed = []
    for _ in range(28):
        generate(fused, 9, batch=3)
        replayed.append(steps()[0])
    assert [count for count, _ in itertools.groupby(replayed)] == [0, 7, 8]
    assert spent.count(budget.TRIAL) == 1


def test_calls_that_end_at_once_pay_for_nothing(twins, spent):
    fused, _ = twins()
    generate(fused)
    stopping(fused, 3)  # Only this one comes as a surprise.
    spent.clear()
    stopping(fused, 3), stopping(fused, 2), generate(fused, 4)
    assert not spent


def test_no_collection_runs_during_a_survey(twins, monkeypatch):
    fused, _ = twins()
    generate(fused)
    seen = []
    monkeypatch.setattr(
        learner, "Survey", lambda *a: seen.append(gc.isenabled()) or survey.Survey(*a)
    )
    generate(fused)
    assert seen == [False] and gc.isenabled()
