"""The three meanings of skip_padding: whatever follows an encoder gets right values."""

import copy
import random

import pytest
import torch

from onepass.torch import fuse, quantize
from padding_models import (
    ACROSS_TOKENS,
    MASKED_POOLS,
    MASKS,
    OPTIONS,
    OTHER_POOLS,
    RIGHT,
    TOKENS,
    WIDTH,
    WITHIN_TOKENS,
    X,
    build,
    close,
    converted,
    first_token,
    headed,
    rows_computed,
    skipping,
)
from tiny_models import TEXT

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("seed", range(4 * len(MASKED_POOLS + OTHER_POOLS)))
def test_a_random_head_gets_right_values(seed):
    draw = random.Random(seed)
    mask = draw.choice(list(MASKS.values()))
    steps = draw.choices(WITHIN_TOKENS * 3 + ACROSS_TOKENS, k=draw.randrange(4))
    pools = [(MASKED_POOLS + OTHER_POOLS)[seed % len(MASKED_POOLS + OTHER_POOLS)]]
    pools += draw.sample(MASKED_POOLS, draw.randrange(2))
    returns_tokens = draw.random() < 0.3

    def head(m, x, mask):
        for step in steps:
            x = step(m, x, mask)
        return [pool(m, x, mask) for pool in pools] + [x] * returns_tokens

    expected = headed()(X, mask, head)
    with torch.inference_mode() if draw.random() < 0.5 else torch.no_grad():
        for option in OPTIONS:
            model = skipping(fuse, option)
            # The second call knows whether the padding is needed.
            for found in (model(X, mask, head), model(X, mask, head)):
                if option and returns_tokens:
                    tokens, is_real = found.pop(), mask.bool()
                    close(tokens[is_real], expected[-1][is_real], 1e-4)
                    if tokens[~is_real].any():
                        close(tokens, expected[-1], 1e-4)
                for ours, right in zip(found, expected, strict=False):
                    close(ours, right, 1e-4)
        results = [skipping(quantize, option)(X, mask, head) for option in OPTIONS]
    for found in results:
        for ours, right in zip(found[: len(pools)], results[-1], strict=False):
            close(ours, right, 0.02)
    close(results[0][0], expected[0], 0.2)


@pytest.mark.parametrize("side", ["right", "left", "middle"])
@pytest.mark.parametrize("step", range(len(WITHIN_TOKENS)))
def test_masked_heads_skip_the_padding(step, side):
    def head(m, x, mask):
        x = WITHIN_TOKENS[step](m, x, mask)
        return [pool(m, x, mask) for pool in MASKED_POOLS]

    model, mask = skipping(), MASKS[side]
    with rows_computed() as rows:
        model(X, mask, head)
    assert rows == [mask.sum()] * 2


@pytest.mark.parametrize("side", ["right", "left", "middle"])
def test_real_tokens_have_the_same_bits_under_each_option(side):
    mask = MASKS[side].repeat_interleave(23, 1)
    x = torch.randn(*mask.shape, WIDTH)

    def head(m, x, mask):
        return [pool(m, step(m, x, mask), mask) for step in WITHIN_TOKENS for pool in MASKED_POOLS]

    results = [skipping(quantize, option)(x, mask, head) for option in OPTIONS]
    headed(quantize, None)(x, mask, OTHER_POOLS[5])
    for found in (*results, headed(quantize, None)(x, mask, head)):
        torch.testing.assert_close(found, results[-1], rtol=0, atol=0)


@pytest.mark.parametrize("side", ["right", "left", "middle"])
def test_attention_in_integers_has_the_same_bits_alone_and_under_each_option(side):
    stock = build("BertModel", TEXT | {"num_attention_heads": 3})
    mask = MASKS[side].repeat_interleave(30, 1)
    tokens = torch.randint(3, 99, mask.shape)
    places = (mask.cumsum(1) - 1).clamp(0, 50)
    for option in OPTIONS:
        model = converted(stock, skip_padding=option)
        y = model(tokens, mask, position_ids=places)[0]
        for row, real in enumerate(mask.bool()):
            ids, ones, own = (each[row, real][None] for each in (tokens, mask, places))
            alone = model(ids, ones, position_ids=own)[0]
            assert torch.equal(y[row, real], alone[0])


def test_a_head_has_the_bits_that_it_has_on_a_plain_tensor():
    def head(m, x, mask):
        return [pool(m, step(m, x, mask), mask) for step in WITHIN_TOKENS for pool in MASKED_POOLS]

    model = skipping(quantize, True)
    plain = model(X, RIGHT, lambda m, x, mask: x)
    plain[RIGHT == 0] = 1
    torch.testing.assert_close(model(X, RIGHT, head), head(model, plain, RIGHT), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Bert", "DistilBert", "Roberta", "MPNet"])
def test_a_classifier_skips_and_a_bare_encoder_computes_once(name):
    for kind, count in ((f"{name}ForSequenceClassification", 15), (f"{name}Model", 21)):
        stock = build(kind)
        model = copy.deepcopy(stock)
        assert "skip_padding=True" in str(quantize(model))
        with rows_computed() as rows:
            model(TOKENS, RIGHT)
            found = model(TOKENS, RIGHT)[0]
            model(TOKENS, RIGHT * 0 + 1)
        assert rows == [21, 21, count, count, 21, 21]
        close(found, stock(TOKENS, RIGHT)[0], 0.06)


def test_a_wrong_guess_is_made_once():
    model = skipping()
    with rows_computed() as rows:
        for head in (OTHER_POOLS[5], OTHER_POOLS[5], first_token, first_token):
            model(X, RIGHT, head)
    assert rows == [15, 15, 21, 21, 21, 21, 21, 21, 15, 15]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_question_answering_and_classifiers_on_any_padding(implementation):
    for name in ("DistilBertForQuestionAnswering", "BertForSequenceClassification"):
        stock = build(name, attn_implementation=implementation)
        model = converted(stock)
        for mask in MASKS.values():
            model(TOKENS, RIGHT)
            close(model(TOKENS, mask)[0], stock(TOKENS, mask)[0], 0.06)


@pytest.mark.parametrize("option", OPTIONS)
def test_siglip_pools_its_last_position(option):
    stock = build("SiglipTextModel", hidden_act="gelu_new", bos_token_id=1, eos_token_id=2)
    model = converted(stock, skip_padding=option)
    with rows_computed() as rows:
        close(model(TOKENS, RIGHT).pooler_output, stock(TOKENS, RIGHT).pooler_output)
    assert rows
