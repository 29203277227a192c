"""The three meanings of skip_padding: whatever follows an encoder gets right values."""

import contextlib
import copy
import functools
import inspect
import pickle
import random
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree
from transformers.models.bert.modeling_bert import BertLayer

import onepass
from onepass import _core
from onepass.torch import fuse, quantize, unfuse
from onepass.torch._padding.recipes import Snapshot
from tiny_models import HEADS, TEXT
from torch_helpers import randomized

pytestmark = pytest.mark.usefixtures("no_grad")
OPTIONS = [None, True, False]
WIDTH = HEADS["hidden_size"]
MASKS = {
    "right": [[1] * 7, [1] * 3 + [0] * 4, [1] * 5 + [0] * 2],
    "left": [[0] * 2 + [1] * 5, [1] * 7, [0] * 6 + [1]],
    "middle": [[1, 0, 0, 1, 1, 0, 1], [1, 1, 0, 1, 0, 0, 0], [1] * 7],
    "empty": [[1] * 4 + [0] * 3, [0] * 7, [1] * 7],
}
MASKS = {name: torch.tensor(rows) for name, rows in MASKS.items()}
RIGHT = MASKS["right"]
TOKENS = torch.randint(3, 99, RIGHT.shape, generator=torch.Generator().manual_seed(0))
X = torch.randn(*RIGHT.shape, WIDTH, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def rows_computed():
    """Collects how many tokens each native layer is given."""
    counts, layer = [], _core.run_program

    def counting(program, rows, operands, *rest):
        if len(operands) >= 4:  # A head has one norm at most.
            counts.append(rows[0].shape[:-1].numel())
        return layer(program, rows, operands, *rest)

    with mock.patch.object(_core, "run_program", counting):
        yield counts


def build(name, sizes=TEXT, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return randomized(kind(kind.config_class(**sizes, **options)))


def converted(model, convert=quantize, **options):
    model = copy.deepcopy(model)
    convert(model, **options)
    return model


def close(found, expected, tolerance=0.04):
    assert type(found) is torch.Tensor
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).norm() <= tolerance * expected.norm()


def states(result):
    """A layer of Transformers 4 returns them in a tuple."""
    return result[0] if type(result) is tuple else result


class Headed(nn.Module):
    """Two layers, and then any function of this module, their result and the mask."""

    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(**HEADS, attn_implementation="sdpa")
        self.layers = nn.ModuleList(BertLayer(config) for _ in range(2))
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.gru, self.dropout = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Dropout()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 7)

    def forward(self, x, mask, head, between=lambda x, keys: x):
        keys = mask.bool()[:, None, None]
        x = between(states(self.layers[0](x, keys)), keys)
        return head(self, states(self.layers[1](x, keys)), mask)


@functools.cache
@torch.inference_mode(False)
def headed(convert=None, option=None):
    torch.manual_seed(0)
    stock = randomized(Headed())
    return stock if convert is None else converted(stock, convert, skip_padding=option)


def first_token(_, x, mask):
    return x[torch.arange(len(x)), mask.argmax(1)]


def skipping(convert=quantize, option=None):
    """It expects that the padding will not be read, and so has to make up for it if it is."""
    model = headed(convert, option)
    model(X, RIGHT, first_token)
    return model


def last_places(mask):
    return mask.shape[1] - 1 - mask.flip(1).argmax(1)


def attention_pool(m, x, mask):
    scores = m.linear(x).tanh().sum(-1).masked_fill(mask == 0, -1e9)
    return torch.bmm(scores.softmax(1)[:, None], x)


WITHIN_TOKENS = [
    lambda m, x, mask: m.norm(x),
    lambda m, x, mask: m.linear(x),
    lambda m, x, mask: m.dropout(x).to(x.dtype).contiguous(),
    lambda m, x, mask: functional.gelu(x) + x,
    lambda m, x, mask: 1 - x.double().tanh().float() / 2,
    lambda m, x, mask: functional.normalize(x, dim=-1) * 7,
    lambda m, x, mask: x / x.norm(dim=2, keepdim=True) * 7 - x.mean(-1, keepdim=True),
    lambda m, x, mask: x @ m.weight + functional.layer_norm(x, [WIDTH]),
    lambda m, x, mask: m.linear(x.contiguous().view(-1, WIDTH)).view(x.shape),
    lambda m, x, mask: m.norm(x.transpose(0, 1)).permute(1, 0, 2).clone(),
    lambda m, x, mask: x.unflatten(2, (2, -1)).softmax(3).flatten(2) * 9,
    lambda m, x, mask: x + first_token(m, x, mask)[:, None],
]
ACROSS_TOKENS = [
    lambda m, x, mask: m.convolution(x.transpose(1, 2)).transpose(1, 2),
    lambda m, x, mask: m.lstm(x)[0],
    lambda m, x, mask: m.gru(x)[0],
    lambda m, x, mask: x - x.mean(1, keepdim=True),
    lambda m, x, mask: x.softmax(1) * 7,
    lambda m, x, mask: x.flip(1) + x.cumsum(1),
    lambda m, x, mask: functional.layer_norm(x, x.shape[1:]),
    lambda m, x, mask: (x @ x.mT / 99).softmax(2) @ x,
    lambda m, x, mask: (x[:, None] * x[:, :, None]).mean(1),
    lambda m, x, mask: functional.relu(x * 1, inplace=True).add_(1),
    lambda m, x, mask: onepass.rms_norm(x),
]
MASKED_POOLS = [
    first_token,
    attention_pool,
    lambda m, x, mask: x[mask.bool()],
    lambda m, x, mask: x.gather(1, last_places(mask)[:, None, None].expand(-1, 1, WIDTH)),
    lambda m, x, mask: (x * mask[..., None].expand(x.size()).float()).sum(1),
    lambda m, x, mask: (mask.unsqueeze(-1).expand_as(x).to(x) * x).sum(1),
    lambda m, x, mask: x.masked_fill(mask[..., None] == 0, -9.0).max(1).values,
    lambda m, x, mask: torch.where(mask[..., None].bool(), x, 0.0).sum(1),
    lambda m, x, mask: x.where(mask[..., None].bool(), torch.ones_like(x)).sum(1),
    lambda m, x, mask: torch.einsum("bsd,bs->bd", x, mask.float()),
    lambda m, x, mask: mask.float()[:, None] @ x,
    lambda m, x, mask: torch.cat([row[keep.bool()] for row, keep in zip(x, mask, strict=True)]),
]
OTHER_POOLS = [
    lambda m, x, mask: x[:, 0],
    lambda m, x, mask: x[:, -1],
    lambda m, x, mask: x[:, -1:],
    lambda m, x, mask: x[1, :3],
    lambda m, x, mask: x.unbind(1)[4],
    lambda m, x, mask: x.mean(1),
    lambda m, x, mask: x.sum(),
    lambda m, x, mask: x.amax((0, 1)),
    lambda m, x, mask: x.reshape(len(x), -1).norm(dim=1),
    lambda m, x, mask: x[mask == 0],
    lambda m, x, mask: (x * mask.roll(1, 1)[..., None]).sum(1),
    lambda m, x, mask: torch.where(mask[..., None].bool(), 0.0, x).sum(1),
    lambda m, x, mask: x.masked_fill(mask[..., None] == 1, 0).sum(1),
    lambda m, x, mask: (mask[:, None] + 0.5) @ x,
    lambda m, x, mask: x.mT @ torch.ones(7),
    lambda m, x, mask: torch.from_numpy(np.asarray(x).mean(1)),
]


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


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["BertModel", "MPNetModel"])
def test_hidden_states_and_what_hooks_keep_are_plain(name, option):
    stock, kept = build(name), []
    model = converted(stock, skip_padding=option)
    model.encoder.layer[0].register_forward_hook(lambda *given: kept.append(given[2]))
    states = model(TOKENS, RIGHT, output_hidden_states=True).hidden_states
    expected = stock(TOKENS, RIGHT, output_hidden_states=True).hidden_states
    assert pytree.tree_leaves(kept)[0] is states[1]
    for found, right in zip(states[1:], expected[1:], strict=True):
        close(found, right * RIGHT[..., None] if option else right)
        assert not vars(found)
        assert torch.equal(nn.Parameter(found), found)
        assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(found)), found)


@pytest.mark.parametrize("option", [None, True])
@pytest.mark.parametrize(
    "look",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(np.from_dlpack(x)),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
        lambda x: nn.Parameter(x).flip(1),
        lambda x: torch.empty(x.shape).copy_(x),
        lambda x: torch.stack([x, x]),
        lambda x: torch.jit._trace.trace(torch.flipud, X)(x),
        lambda x: torch.compile(lambda y: y.cumsum(1), backend="eager")(x),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_any_other_use_sees_right_values(look, option):
    found = skipping(fuse, option)(X, RIGHT, lambda m, x, mask: look(x))
    close(found, headed()(X, RIGHT, lambda m, x, mask: look(x)), 1e-5)


def write_a_view(x, keys):
    x[:, 0].mul_(3)
    return x


def write_after_a_view(m, x, mask):
    view, first, double = x[..., :5], x[:, 0], x * 2
    x += 1
    return view + double[..., :5] + first[:, None, :5]


def write_an_operand(m, x, mask):
    term = torch.ones(x.shape)
    total = x + term
    term.zero_()
    return total


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("head", "between"),
    [
        (lambda m, x, mask: x, write_a_view),
        (lambda m, x, mask: x, lambda x, keys: x.mul_(2)),
        (lambda m, x, mask: x, lambda x, keys: (keys[0, ..., 2:].fill_(False), x)[1]),
        (lambda m, x, mask: x, lambda x, keys: (keys.fill_(True), x * 2)[1]),
        (lambda m, x, mask: x.transpose_(0, 1)[:, 0] * 2, lambda x, keys: x),
        (write_after_a_view, lambda x, keys: x),
        (write_an_operand, lambda x, keys: x),
    ],
)
def test_changes_in_place(head, between, mode):
    with mode():
        close(skipping(fuse)(X, RIGHT, head, between), headed()(X, RIGHT, head, between), 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_and_a_mask_that_are_written_before_the_padding_is_read(mode):
    def spoil(m, x, mask):
        given.zero_()
        mask.fill_(True)
        return x

    with mode():
        given = X.clone()
        found = skipping(fuse)(given, RIGHT.bool(), spoil)
    close(found, headed()(X, RIGHT, lambda m, x, mask: x), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[:1].expand(5, 7)])
def test_a_snapshot_lasts_until_its_source_is_written(view, dtype):
    source = RIGHT.to(dtype)
    snapshot = Snapshot(view(source))
    assert snapshot.is_current()
    source[0, 3] = 0
    assert not snapshot.is_current()
    assert torch.equal(snapshot.copy, view(RIGHT.to(dtype)))


def test_a_long_chain_neither_recurses_nor_holds_its_steps():
    steps = []

    def head(m, x, mask):
        for _ in range(sys.getrecursionlimit() + 9):
            x = -x
            steps.append(weakref.ref(x.pending.dense()) if hasattr(x, "pending") else lambda: None)
        assert not any(step() is not None for step in steps[:-1])
        return x

    close(skipping(fuse)(X, RIGHT, head), headed()(X, RIGHT, head), 1e-5)


def test_a_hook_that_stops_the_model_keeps_a_plain_tensor():
    kept = []

    def stop(m, x, mask):
        kept.append(x)
        raise StopIteration

    for model in (skipping(fuse), headed()):
        with pytest.raises(StopIteration):
            model(X, RIGHT, stop)
    close(*kept, 1e-5)
    assert type(headed(fuse)(X, RIGHT, lambda m, x, mask: x)) is torch.Tensor


def test_a_layer_on_its_own():
    keys = RIGHT.bool()[:, None, None]
    expected = states(headed().layers[0](X, keys))
    close(states(headed(quantize, None).layers[0](X, keys)), expected)
    close(states(headed(quantize, True).layers[0](X, keys)), expected * RIGHT[..., None])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.flip(1) * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(1) * 2


@pytest.mark.parametrize("option", [None, True])
def test_without_no_grad_it_skips_and_refuses_a_backward_pass(option):
    def pooled(m, x, mask):
        return MASKED_POOLS[4](m, m.linear(m.norm(m.dropout(x))), mask)

    heads = pooled, first_token, OTHER_POOLS[5], WITHIN_TOKENS[0], lambda m, x, _: Doubled.apply(x)
    for head in heads:
        expected = skipping(quantize, option)(X, RIGHT, head)
        model = skipping(quantize, option)
        with torch.enable_grad(), rows_computed() as rows:
            found = model(X, RIGHT, head)
            with pytest.raises(RuntimeError, match="no gradient"):
                found.sum().backward()
        close(found, expected, 1e-6)
        assert rows == [15, 15] or head not in heads[:2]


def test_a_head_on_a_frozen_encoder_gets_right_gradients():
    def head(m, x, mask):
        return (m.norm(x) @ m.weight).tanh().mean(1) + (x * scale).sum(1)

    gradients = []
    for model in (copy.deepcopy(headed()), copy.deepcopy(headed(fuse))):
        model.layers.requires_grad_(False)
        model(X, RIGHT, first_token)
        scale = RIGHT[..., None].float().requires_grad_()
        with torch.enable_grad():
            loss = model(X, RIGHT, head).square().sum()
            gradients.append(torch.autograd.grad(loss, [model.weight, model.norm.weight, scale]))
    for expected, found in zip(*gradients, strict=True):
        close(found, expected, 1e-4)


def test_threads_share_a_model():
    model, results = headed(fuse), {}
    heads = [first_token, OTHER_POOLS[5], WITHIN_TOKENS[0], attention_pool]

    def work(head):
        with torch.inference_mode():
            results[head] = [model(X, RIGHT, head) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(head,)) for head in heads]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for head in heads:
        for found in results[head]:
            close(found, headed()(X, RIGHT, head), 1e-4)


def test_scopes_cannot_be_seen_and_are_undone():
    stock = build("BertForSequenceClassification")
    model = converted(stock, fuse, skip_padding=None)
    assert (str(model), str(type(model))) == (str(stock), str(type(stock)))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert model.config_class is stock.config_class
    assert type(model) is not type(stock)
    # start_multi_process_pool sends a class method to its workers.
    assert pickle.loads(pickle.dumps(type(model).from_pretrained)) == type(stock).from_pretrained
    unfuse(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize("option", OPTIONS)
def test_a_pickle_keeps_the_option(option):
    stock = build("BertModel")
    model = pickle.loads(pickle.dumps(converted(stock, skip_padding=option)))
    expected = stock(TOKENS, RIGHT)[0]
    with rows_computed() as rows:
        close(model(TOKENS, RIGHT)[0], expected * RIGHT[..., None] if option else expected)
    assert rows == [15 if option else 21] * 2


def test_a_pickle_without_scopes_keeps_its_zeros():
    """0.1.0 saved the option on each layer, and left the modules around them alone."""
    stock = build("BertModel")
    model = converted(stock, skip_padding=False)
    for layer in model.encoder.layer:
        vars(layer).update(_onepass_skips_padding=True, _onepass_feeds_a_layer=True)
    with rows_computed() as rows:
        found = pickle.loads(pickle.dumps(model))(TOKENS, RIGHT)[0]
    close(found, stock(TOKENS, RIGHT)[0] * RIGHT[..., None])
    assert rows == [15, 15]


@pytest.mark.parametrize("convert", [fuse, quantize])
@pytest.mark.parametrize("option", [1, 0, "auto"])
def test_another_option_is_refused(convert, option):
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    with pytest.raises(TypeError, match="skip_padding must be None, True or False"):
        convert(model, skip_padding=option)
    assert list(map(type, model)) == [nn.LayerNorm, nn.Linear]
