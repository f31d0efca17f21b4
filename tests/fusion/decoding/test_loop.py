"""All that `generate` does round the step is as in stock."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny_models import assert_same, generate

from dsl_kernels import cutedsl
from dsl_kernels.fusion.decoding import survey


class Witness:
    """A streamer, a logits processor and a stopping criterion that note what they are shown."""

    def __init__(self, stop_at):
        self.seen, self.stop_at = [], stop_at

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

    def process(self, text, scores):
        self.seen.append(text.tolist())
        return scores * 0.5

    def stop(self, text, scores):
        self.seen.append(text.tolist())
        return torch.full_like(text[:, 0], text.shape[1] >= self.stop_at, dtype=torch.bool)


def tensors_of(cache):
    states = (getattr(each, "recurrent_states", {}).values() for each in cache.layers)
    keys = ((getattr(x, "keys", None), getattr(x, "values", None)) for x in cache.layers)
    return [each for group in (*states, *keys) for each in group if each is not None]


def test_sampling_and_callbacks_see_what_they_see_in_stock(twins, steps, device):
    outcomes = []
    for model in twins():
        witness = Witness(stop_at=25)
        callbacks = {"logits_processor": [witness.process], "stopping_criteria": [witness.stop]}
        torch.manual_seed(1)
        out = generate(model, 99, do_sample=True, output_scores=True, streamer=witness, **callbacks)
        outcomes.append((out, witness.seen, torch.rand(4, device=device)))
    (found, seen, drawn), (expected, stock_seen, stock_drawn) = outcomes
    assert_same(found, expected)
    torch.testing.assert_close(found.scores, expected.scores, atol=2e-3, rtol=2e-3)
    assert seen == stock_seen and drawn.equal(stock_drawn)
    assert steps() == (12, [])


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "Gemma3ForCausalLM", "Qwen3_5ForCausalLM"])
def test_a_cache_that_stopped_early_is_stocks_and_can_be_continued(name, twins, steps):
    fused, stock = twins(name)
    options = {"stopping_criteria": [Witness(stop_at=40).stop]}
    outs = [generate(model, 99, **options) for model in (fused, stock)]
    ours, theirs = (each.past_key_values for each in outs)
    assert [*map(type, ours.layers)] == [*map(type, theirs.layers)]
    assert ours.get_seq_length() == theirs.get_seq_length() == 39
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), atol=1e-3, rtol=1e-3)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in tensors_of(ours))
    assert steps()[0] > 15

    text = torch.cat([outs[0].sequences, outs[0].sequences[:, -4:]], 1)
    mask = torch.ones_like(text)
    mask[0, :3] = 0
    given = {"input_ids": text, "attention_mask": mask}
    ours = pickle.loads(pickle.dumps(ours))
    found = generate(fused, **given, past_key_values=ours)
    assert_same(found, generate(stock, **given, past_key_values=theirs))
    assert found.past_key_values is ours and ours.get_seq_length() == theirs.get_seq_length()
    assert steps() == (11, [])


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "Qwen3_5ForCausalLM"])
def test_a_callback_may_read_the_cache_and_change_it(name, twins, steps):
    outs, lengths = [], []
    for model in twins(name):
        cache = transformers.DynamicCache(config=model.config)

        def meddle(text, scores, cache=cache):
            lengths.append(cache.get_seq_length(3))
            if text.shape[1] == 16:
                cache.reorder_cache(torch.tensor([1, 0]))
            return scores

        outs.append(generate(model, past_key_values=cache, logits_processor=[meddle]))
    assert_same(*outs)
    assert lengths[:12] == lengths[12:] and steps() == (8, [])


def test_an_empty_cache_of_the_callers_shares_the_program(twins, steps):
    fused, stock = twins()
    generate(fused)
    assert_same(generate(fused, past_key_values=transformers.DynamicCache()), generate(stock))
    assert steps() == (8 + 11, [])


def test_an_input_that_a_callback_changes_in_place_is_read_again(twins, steps, device):
    outs = []
    for model in twins():
        gain, forward = torch.ones((), device=device), model.forward

        def with_gain(*, gain, forward=forward, **inputs):
            out = forward(**inputs)
            out.logits = out.logits * gain
            return out

        model.forward, model._validate_model_kwargs = with_gain, lambda kwargs: None
        grow = [lambda text, scores, gain=gain: scores + 0 * gain.add_(1)]
        outs.append(generate(model, batch=1, gain=gain, logits_processor=grow))
    assert_same(*outs)
    assert steps() == (8, [])


def test_an_error_in_a_callback_leaves_the_cache_and_the_model_whole(twins):
    fused, stock = twins()
    cache = transformers.DynamicCache(config=fused.config)

    def fail(text, scores):
        if text.shape[1] == 16:
            raise KeyError("mine")
        return scores

    with pytest.raises(KeyError, match="mine"):
        generate(fused, past_key_values=cache, logits_processor=[fail])
    assert cache.get_seq_length() == 16
    assert_same(generate(fused), generate(stock))


def test_no_step_runs_past_a_table_of_positions(twins, steps):
    fused, stock = twins("GPT2LMHeadModel", n_positions=24)
    options = {"stopping_criteria": [Witness(stop_at=25).stop], "batch": 1}
    assert_same(generate(fused, 99, **options), generate(stock, 99, **options))
    assert steps() == (12, [])


@pytest.mark.parametrize("is_learned", [False, True])
def test_threads_share_a_model(twins, steps, device, is_learned):
    fused, stock = twins()
    if is_learned:
        generate(fused, 32)
    lengths = [*range(5, 17)]

    def work(length):
        torch.rand(8, device=device)
        torch.get_device_module(device).synchronize()
        return generate(fused, 32, length=length)

    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(work, lengths)]
    for length, each in zip(lengths, found, strict=True):
        assert_same(each, generate(stock, 32, length=length))
    replayed, reasons = steps()
    assert replayed > 250, reasons


def test_one_thread_does_not_end_anothers_pause_of_the_collector():
    first, second = survey.no_collections(), survey.no_collections()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not gc.isenabled()
    assert gc.isenabled()


def test_inference_mode_may_come_and_go(twins, steps):
    fused, stock = twins()
    for is_on in True, False, True:
        with torch.inference_mode(is_on):
            assert_same(generate(fused), generate(stock))
    assert steps() == (8 + 11 + 11, [])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "it is a beam search"),
        ({"prompt_lookup_num_tokens": 2, "batch": 1}, "it is assisted decoding"),
        ({"use_cache": False}, "it has no cache"),
        ({"output_hidden_states": True}, "it returns attentions or hidden states"),
        (
            {"cache_implementation": "static", "disable_compile": True},
            "its cache is a StaticCache",
        ),
    ],
)
def test_what_is_not_served_runs_in_stock_with_a_reason(options, reason, twins, steps):
    fused, stock = twins()
    assert generate(fused, **options).sequences.equal(generate(stock, **options).sequences)
    assert steps() == (0, [reason])


def test_other_models_and_disabled_calls_are_stocks(twins, steps):
    fused, stock = twins()
    generate(fused)
    steps()
    expected = generate(stock)
    with cutedsl.disabled():
        assert_same(generate(fused), expected)
    assert_same(generate(copy.deepcopy(fused)), expected)
    assert steps() == (0, [])
