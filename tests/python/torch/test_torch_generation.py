"""Generation over the int8 cache."""

import copy
import functools
import inspect
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from transformers import DynamicCache, GenerationMixin

import architectures
from onepass import _core
from onepass.torch import quantize, quantize_cache
from onepass.torch._blocks import binding
from onepass.torch._cache.layers import Int8Layer
from torch_helpers import kernel_calls

pytestmark = pytest.mark.usefixtures("no_grad")
DECODERS = ["llama", "qwen3", "gemma2", "gemma3_text", "mistral", "gpt2", "gpt_neox"]
TRANSLATORS = ["t5", "bart", "marian", "m2m_100", "whisper"]
TOKENS = torch.randint(3, 99, (3, 40), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(12) >= torch.tensor([[0], [7], [3]])).long()
SCORED = {"output_logits": True, "return_dict_in_generate": True}
_PARAMETERS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"
"""Transformers has renamed it."""
newest = pytest.mark.skipif(architectures.IS_OLDER, reason="its layers may take other paths")


@functools.cache
def pair(name, skip_padding=None, **options):
    """The float model and the int8 one. No test changes them."""
    stock = architectures.build(name, has_head=True, **options)
    stock.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    stock.generation_config.begin_suppress_tokens = None
    model = copy.deepcopy(stock)
    quantize(model, skip_padding=skip_padding)
    return stock, model


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def source_for(model):
    inputs = architectures.inputs_for(model, 9) if model.config.is_encoder_decoder else {}
    return {name: value for name, value in inputs.items() if name != "decoder_input_ids"}


def forced(model, tokens, sizes, cache=None):
    """The logits of some tokens, given so many at a time, and the cache."""
    key = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    logits = []
    for part in tokens.split(sizes, 1):
        result = model(**source_for(model), **{key: part, CACHE: cache})
        logits.append(result.logits)
        cache = result[CACHE]
    return torch.cat(logits, 1), cache


def generated(model, *args, **kwargs):
    return model.generate(*args, **{"max_new_tokens": 8} | SCORED | kwargs)


def is_int8(cache):
    return all(isinstance(layer, Int8Layer) for layer in cache.layers)


@pytest.fixture
def rows(monkeypatch):
    """How many each program runs on, apart from those that are queued."""
    counts, run = [], _core.run_program
    monkeypatch.setattr(
        _core, "run_program", lambda *a: counts.append(a[1][0].shape[:-1].numel()) or run(*a)
    )
    return counts


@pytest.mark.parametrize("name", DECODERS + TRANSLATORS)
def test_a_prompt_its_chunks_and_its_steps_agree(name):
    stock, model = pair(name)
    whole, _ = forced(model, TOKENS, 40)
    assert error(whole, forced(stock, TOKENS, 40)[0]) < 0.05
    parts, cache = forced(model, TOKENS, [11, 20, *[1] * 9])
    if architectures.IS_OLDER:
        assert error(parts, whole) < 0.03
        return
    assert torch.equal(parts, whole)
    assert is_int8(getattr(cache, "self_attention_cache", cache))
    with kernel_calls() as calls:
        forced(model, TOKENS[:, :1], 1, cache)
    assert calls.count("run_programs") == 1
    assert calls.count("run_program") == 2 * (name in TRANSLATORS)  # The encoder's.


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "t5", "marian", "whisper"])
def test_beams_have_the_logits_of_their_own_sequences(name):
    stock, model = pair(name)
    inputs = source_for(model) or {"input_ids": TOKENS[:, :5]}
    # Whisper's own method regroups the logits, though not by the beams that they came from.
    search = model.generate
    if name == "whisper":
        cache = quantize_cache(transformers.EncoderDecoderCache(DynamicCache(), DynamicCache()))
        search = functools.partial(GenerationMixin.generate, model, **{CACHE: cache})
    options = {"max_new_tokens": 8, "num_beams": 3, "output_scores": True, "length_penalty": 1.0}
    found = search(**inputs, **options, **SCORED)
    steps = torch.stack(found.logits)[torch.arange(8), found.beam_indices[:, :8]]
    tokens = found.sequences[:, :-1]
    assert error(steps, forced(stock, tokens, 40)[0][:, -8:]) < 0.05
    assert architectures.IS_OLDER or torch.equal(steps, forced(model, tokens, 40)[0][:, -8:])


@newest
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_beams_share_their_source_and_no_work_goes_to_its_padding(name, rows):
    _, model = pair(name)
    inputs = source_for(model)
    generated(model, **inputs, num_beams=4)
    rows.clear()
    found = generated(model, **inputs, num_beams=4)
    assert rows == [inputs["attention_mask"].sum()] * 4  # Two layers, and then their keys.
    alone = generated(model, inputs["input_ids"][2:, :5], num_beams=4)
    assert torch.equal(torch.stack(found.logits)[:, 8:], torch.stack(alone.logits))
    layers = found[CACHE].cross_attention_cache.layers, alone[CACHE].cross_attention_cache.layers
    assert layers[0][0].nbytes == 3 * layers[1][0].nbytes
    computed = generated(pair(name, False)[1], **inputs, num_beams=4)
    assert torch.equal(torch.stack(found.logits), torch.stack(computed.logits))


@newest
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_left_padding_costs_nothing_and_changes_no_bit(name, implementation, rows):
    _, model = pair(name, attn_implementation=implementation)
    generated(model, TOKENS[:, :12], attention_mask=LEFT)
    rows.clear()
    found = torch.stack(generated(model, TOKENS[:, :12], attention_mask=LEFT).logits)
    assert rows == [LEFT.sum()] * 2
    assert torch.equal(found[:, 1:2], torch.stack(generated(model, TOKENS[1:2, 7:12]).logits))
    computing = pair(name, False, attn_implementation=implementation)[1]
    computed = generated(computing, TOKENS[:, :12], attention_mask=LEFT)
    assert is_int8(computed[CACHE])
    assert torch.equal(found, torch.stack(computed.logits))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_that_is_returned_is_right(implementation):
    stock, model = pair("llama", attn_implementation=implementation)
    options = {"attention_mask": LEFT, "output_hidden_states": True, "max_new_tokens": 2}
    generated(model, TOKENS[:, :12], attention_mask=LEFT)
    found, expected = (generated(m, TOKENS[:, :12], **options) for m in (model, stock))
    for ours, theirs in zip(found.hidden_states[0], expected.hidden_states[0], strict=True):
        assert type(ours) is torch.Tensor
        assert error(ours[LEFT == 0], theirs[LEFT == 0]) < 0.03
    assert error(found.hidden_states[1][1], expected.hidden_states[1][1]) < 0.03


def through_a_pickle(cache):
    return pickle.loads(pickle.dumps(cache))


def through_floats(cache):
    for layer in cache.layers:
        layer.keys = layer.keys.clone()
    return cache


@newest
@pytest.mark.parametrize("passed", [copy.deepcopy, through_a_pickle, through_floats])
@pytest.mark.parametrize("window", [None, 8])
def test_a_mask_that_shows_what_was_left_out_is_an_error(window, passed):
    _, model = pair("mistral", sliding_window=window)
    for _ in range(2):
        cache = generated(model, TOKENS[:, :12], attention_mask=LEFT, max_new_tokens=1)[CACHE]
    other = passed(copy.deepcopy(cache))
    with pytest.raises(ValueError, match="left out as padding"):
        forced(model, TOKENS[:, :1], 1, other)
    assert [layer.get_seq_length() for layer in other.layers] == [12, 12]
    step = {"input_ids": TOKENS[:, :1], "attention_mask": torch.cat([LEFT, LEFT[:, -1:]], 1)}
    assert error(*(model(**step, **{CACHE: each}).logits for each in (other, cache))) < 0.01


@newest
def test_real_tokens_whose_keys_and_values_are_set_to_zeros_are_not_padding():
    results = []
    for model in pair("llama"):
        cache = generated(model, TOKENS[:, :12], attention_mask=LEFT, max_new_tokens=1)[CACHE]
        for layer in cache.layers:
            layer.keys[:, :, 7:] = layer.values[:, :, 7:] = 0
        mask = torch.cat([LEFT, LEFT[:, -1:]], 1)
        results.append(model(TOKENS[:, :1], attention_mask=mask, **{CACHE: cache}).logits)
    assert error(*results) < 0.05


@newest
def test_a_sources_values_that_are_held_over_a_step_can_still_be_written():
    results = []
    for model in pair("t5"):
        cache = forced(model, TOKENS[:, :2], 1)[1]
        held = [layer.values.detach() for layer in cache.cross_attention_cache.layers]
        forced(model, TOKENS[:, 2:3], 1, cache)
        for values in held:
            values.zero_()
        results.append(forced(model, TOKENS[:, 3:4], 1, cache)[0])
    assert error(results[1], results[0]) < 0.05


def test_only_the_last_logits_of_a_prompt_are_computed():
    _, model = pair("llama")
    shapes = []
    with model.lm_head.register_forward_hook(lambda _, x, y: shapes.append(y.shape[1])):
        generated(model, TOKENS)
    assert shapes == [1] * 8


def test_a_callers_cache_stays_in_float_unless_it_is_marked():
    stock, model = pair("llama")
    expected, floats = forced(stock, TOKENS, 40)
    found, cache = forced(model, TOKENS, [39, 1], DynamicCache())
    generated(model, TOKENS, **{CACHE: (other := DynamicCache())})
    assert not any(isinstance(layer, Int8Layer) for layer in (*cache.layers, *other.layers))
    assert error(found, expected) < 0.03
    marked = quantize_cache(forced(model, TOKENS[:, :30], 30, DynamicCache())[1])
    assert error(forced(model, TOKENS[:, 30:], 10, marked)[0], expected[:, 30:]) < 0.03
    assert is_int8(marked) or architectures.IS_OLDER
    assert error(marked.layers[1].keys, floats.layers[1].keys) < 0.03
    with pytest.raises(TypeError, match="needs a DynamicCache, got StaticCache"):
        quantize_cache(transformers.StaticCache(model.config, max_cache_len=4))


@newest
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_reading_copying_and_reusing(name):
    stock, model = pair(name)
    expected, floats = forced(stock, TOKENS, [30, 10])
    whole = forced(model, TOKENS, 40)[0]
    _, cache = forced(model, TOKENS[:, :30], 30)
    twin, loaded = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    assert [layer.keys.shape[2] for layer in cache.layers] == [5 if name != "llama" else 30, 30]
    forced(model, TOKENS[:, :3], 3, copy.deepcopy(cache))
    for each in (cache, twin):
        assert torch.equal(forced(model, TOKENS[:, 30:], 10, each)[0], whole[:, 30:])
    for ours, theirs in zip(cache.layers, floats.layers, strict=True):
        assert max(error(ours.keys, theirs.keys), error(ours.values, theirs.values)) < 0.03
    assert b"onepass.torch" not in pickle.dumps(cache)
    for user in (model, stock):
        assert (
            error(forced(user, TOKENS[:, 30:], 10, copy.deepcopy(loaded))[0], expected[:, 30:])
            < 0.03
        )
    assert error(*(forced(stock, TOKENS[:, :2], 2, each)[0] for each in (twin, floats))) < 0.03
    cache.reset()
    assert torch.equal(forced(model, TOKENS[:1], 40, cache)[0], whole[:1])


def zero_values(cache):
    for layer in cache.layers:
        layer.values[:, :, 5:] = 0


def halve(cache):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]


@pytest.mark.parametrize(
    ("change", "sequences"),
    [
        (zero_values, 3),
        (halve, 3),
        (lambda cache: cache.crop(-17), 3),
        (lambda cache: cache.reorder_cache(torch.tensor([2, 2, 0])), 3),
        (lambda cache: cache.batch_select_indices(torch.tensor([True, False, True])), 2),
        (lambda cache: cache.batch_repeat_interleave(2), 6),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_to_the_cache_takes_effect(change, sequences, mode):
    logits = []
    for model in pair("llama")[::-1]:
        with mode():
            _, cache = forced(model, TOKENS, 40)
            change(cache)
            logits.append(forced(model, TOKENS.repeat(2, 1)[:sequences, :3], 3, cache)[0])
    assert error(*logits) < 0.03


@newest
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_assisted_decoding_and_a_second_turn_change_no_token(name):
    _, model = pair(name)
    expected = model.generate(TOKENS[:1, :9], max_new_tokens=30)
    for options in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": pair("qwen3")[1]}):
        assert torch.equal(model.generate(TOKENS[:1, :9], max_new_tokens=30, **options), expected)
    first = generated(model, TOKENS[:1, :9], max_new_tokens=12)
    turn = {"attention_mask": torch.ones(1, 25), CACHE: first[CACHE]}
    second = model.generate(expected[:, :25], max_new_tokens=14, **turn)
    assert torch.equal(second, expected)


@newest
def test_memory_is_under_a_third_and_a_window_is_a_ring():
    sizes = {"head_dim": 64, "max_position_embeddings": 1024}
    stock, model = pair("gemma3_text", **sizes)
    tokens = TOKENS.repeat(1, 8)
    ours, theirs = (forced(each, tokens, [200, 119, 1])[1] for each in (model, stock))
    block = ours.layers[1].nbytes / 10
    for layer, floats in zip(ours.layers, theirs.layers, strict=True):
        assert layer.nbytes <= 0.3 * 2 * floats.keys.nbytes + block
    assert ours.layers[0].nbytes == block


@newest
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("batch", "another batch: it has 3 sequences, and the call has 2"),
        ("heads", "another model: its layer 0 has 2 heads of size 16, not 4 of size 16"),
        ("weights", "another model: its layer 0 was written by other weights"),
        ("memory", "cannot allocate"),
        ("interrupt", None),
    ],
)
@pytest.mark.parametrize("tokens", [1, 30])
def test_an_error_leaves_the_cache_as_it_was(change, message, tokens):
    stock, model = pair("llama")
    whole = forced(model, TOKENS, 40)[0]
    _, cache = forced(model, TOKENS[:, :10], 10)
    other = pair("llama", num_key_value_heads=4)[1] if change == "heads" else model
    if change == "weights":
        other = copy.deepcopy(stock)
        other.model.layers[0].self_attn.k_proj.reset_parameters()
        quantize(other)
    failure = {"memory": MemoryError("cannot allocate"), "interrupt": KeyboardInterrupt()}
    hook = mock.Mock(side_effect=failure.get(change), return_value=None)
    with (
        other.model.layers[1].register_forward_pre_hook(hook),
        pytest.raises(type(failure.get(change, ValueError())), match=message),
    ):
        forced(other, TOKENS[: 2 if change == "batch" else 3, :tokens], tokens, cache)
    assert torch.equal(forced(model, TOKENS[:, 10:], 30, cache)[0], whole[:, 10:])


@newest
def test_a_large_channel_in_the_keys_costs_little():
    stock = architectures.build("qwen3", has_head=True)
    for layer in stock.model.layers:
        layer.self_attn.k_norm.weight[[7, 15]] *= 200
        layer.self_attn.q_norm.weight[[7, 15]] /= 200
    expected, models = stock(TOKENS).logits, [copy.deepcopy(stock) for _ in range(2)]
    profile = binding.key_profile

    def unbalanced(*args):
        return (found := profile(*args))._replace(balance=torch.ones_like(found.balance))

    for model in models:
        quantize(model)
    in_float = error(models[0](TOKENS, use_cache=False).logits, expected)
    assert error(models[0](TOKENS).logits, expected) < 2 * in_float
    with mock.patch.object(binding, "key_profile", unbalanced):
        assert error(models[1](TOKENS).logits, expected) > 4 * in_float


def test_hooks_see_and_change_the_layers_of_a_step():
    logits, seen = [], []

    def change(_, x, y):
        y = y[0] if isinstance(y, tuple) else y
        seen.append(y.clone())
        x[0].zero_() if x else None
        y.mul_(-1)

    for model in pair("llama")[::-1]:
        _, cache = forced(model, TOKENS, 40)
        with model.model.layers[0].register_forward_hook(change):
            logits.append(forced(model, TOKENS[:, :1], 1, cache)[0])
    assert max(error(*logits), error(*seen)) < 0.03


@newest
def test_an_operand_that_is_written_after_its_layer_is_taken_as_it_was():
    _, model = pair("llama")
    _, cache = forced(model, TOKENS, 40)
    expected = forced(model, TOKENS[:, :1], 1, copy.deepcopy(cache))[0]

    def spoil(_, args, kwargs, y):
        kwargs["position_embeddings"][0].zero_()

    with model.model.layers[1].register_forward_hook(spoil, with_kwargs=True):
        assert torch.equal(forced(model, TOKENS[:, :1], 1, cache)[0], expected)


def test_attention_weights_can_be_asked_for_midway():
    logits = []
    for model in pair("llama", attn_implementation="eager")[::-1]:
        _, cache = forced(model, TOKENS, 40)
        step = model(TOKENS[:, :1], output_attentions=True, **{CACHE: cache})
        assert step.attentions[1].shape == (3, 4, 1, 41)
        logits.append(forced(model, TOKENS[:, :2], 1, cache)[0])
    assert error(*logits) < 0.03


def test_steps_with_gradients_on_and_in_16_bits():
    stock, _ = pair("llama")
    model = copy.deepcopy(stock).bfloat16()
    quantize(model)
    with torch.enable_grad():
        logits, _ = forced(model, TOKENS[:, :9], [7, 1, 1])
        with pytest.raises(RuntimeError, match="has no gradient"):
            logits.sum().backward()
    assert error(logits.detach().float(), forced(stock, TOKENS[:, :9], 9)[0]) < 0.04


def test_threads_generate_from_one_model_and_one_prefix():
    _, model = pair("llama")
    _, prefix = forced(model, TOKENS[:1, :20], 20)

    def finish(row):
        tokens = torch.cat([TOKENS[:1, :20], TOKENS[row % 3 :][:1, 20:]], 1)
        return model.generate(tokens, max_new_tokens=20, **{CACHE: copy.deepcopy(prefix)})

    expected = [finish(row) for row in range(3)] * 2
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(finish, range(6)), expected))


def test_sampling_streams_the_same_tokens_as_it_returns():
    _, model = pair("llama")
    streamer = mock.Mock()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tokens = model.generate(TOKENS[:1, :5], do_sample=True, max_new_tokens=6, streamer=streamer)
    streamed = torch.cat([call.args[0].flatten() for call in streamer.put.call_args_list])
    assert torch.equal(streamed, tokens[0])
