"""A layer that differs from the usual one in any one way still computes what its code says."""

import copy
import math

import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import architectures
from onepass.torch import fuse, quantize, unfuse
from torch_helpers import kernel_calls, randomized

pytestmark = pytest.mark.usefixtures("no_grad")
HEADS, SIZE = 2, 8
WIDTH = HEADS * SIZE


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def distances(scores):
    places = torch.arange(scores.shape[-1])
    return (places[:, None] - places).abs()


def window(scores, width=8):
    return scores.masked_fill(distances(scores) > width, -1e30)


def by_length(q):
    length = q.shape[2]
    return q * max(1, math.log(length) / math.log(32))


def as_heads(y):
    return y.reshape(y.shape[0], -1, HEADS, SIZE).transpose(1, 2)


def in_place(x):
    kept = x[..., :4]
    x.mul_(2)
    return torch.cat([kept, x[..., 4:]], -1)


# A place in the layer, what stands there instead, and whether steps can do it at every length.
CHANGES = {
    "nothing": ("q", lambda q: q, True),
    "another scale": ("q", lambda q: q * 1.7, True),
    "a negative scale": ("k", lambda k: -k, True),
    "a scale by the length": ("q", by_length, False),
    "a scale on some channels": ("q", lambda q: q * torch.linspace(1, 2, SIZE), False),
    "an offset on the queries": ("q", lambda q: q + 0.5, False),
    "heads in another order": ("k", lambda k: torch.cat([k[:, 1:], k[:, :1]], 1), False),
    "one head of keys": ("k", lambda k: k[:, :1], False),
    "halves swapped": ("k", lambda k: torch.cat(k.chunk(2, -1)[::-1], -1), False),
    "keys rolled": ("k", lambda k: k.roll(1, 2), False),
    "values scaled": ("v", lambda v: v * 2, False),
    "values shifted": ("v", lambda v: functional.pad(v, (0, 0, 1, 0))[:, :, :-1], False),
    "rotary the other way": ("turned", lambda x: -x, False),
    "half of the rotary": ("turned", lambda x: x * 0.5, False),
    "a window": ("scores", window, True),
    "a window when long": ("scores", lambda s: window(s) if s.shape[-1] > 32 else s, True),
    "a slope": ("scores", lambda s: s + distances(s) * -0.1, True),
    "a slope subtracted": ("scores", lambda s: s - distances(s) * 0.1, False),
    "booleans added": ("scores", lambda s: s + (distances(s) < 3), False),
    "a number added": ("branch", lambda y: y + y.shape[1], False),
    "a mild window": ("scores", lambda s: s.masked_fill(distances(s) > 3, -2.0), False),
    "a cap": ("scores", lambda s: torch.tanh(s / 1.5) * 1.5, True),
    "a clamp": ("scores", lambda s: s.clamp(max=1.0), False),
    "a clamp when long": ("scores", lambda s: s.clamp(max=1.0) if s.shape[-1] > 200 else s, False),
    "scores transposed": ("scores", lambda s: s.transpose(2, 3), False),
    "a temperature after the mask": ("masked", lambda s: s * 1e-5, False),
    "weights squared": ("weights", lambda w: w * w, False),
    "weights transposed": ("weights", lambda w: w.transpose(2, 3), False),
    "heads interleaved": ("attended", lambda y: as_heads(y.permute(0, 2, 3, 1)), False),
    "heads not transposed": ("attended", as_heads, False),
    "a scale on a branch": ("branch", lambda y: y * 0.3, True),
    "a branch reversed": ("branch", lambda y: y.flip(1), False),
    "a branch centred": ("branch", lambda y: y - y.mean(1, keepdim=True), False),
    "a view overwritten": ("branch", in_place, False),
    "a branch rounded": ("branch", lambda y: y.bfloat16().float(), False),
    "a floor": ("hidden", lambda h: h.clamp(min=1e-2), False),
    "a far cap": ("hidden", lambda h: h.clamp(max=1.5), False),
    "an activation squared": ("hidden", lambda h: h * h, True),
}  # fmt: skip


class Layer(nn.Module):
    def __init__(self, place, change):
        super().__init__()
        self.place, self.change = place, change
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def at(self, place, value):
        return self.change(value) if place == self.place else value

    def forward(self, x, attention_mask):
        batch, length, _ = x.shape
        heads = self.qkv(self.first(x)).view(batch, length, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
        angles = torch.arange(length)[:, None] * torch.linspace(0.1, 1, SIZE // 2).repeat(2)
        q, k = (h * angles.cos() + self.at("turned", turned(h)) * angles.sin() for h in heads[:2])
        scores = self.at("scores", self.at("q", q) @ self.at("k", k).transpose(2, 3))
        weights = self.at("weights", self.at("masked", scores + attention_mask).softmax(-1))
        attended = self.at("attended", weights @ self.at("v", heads[2]))
        x = x + self.at("branch", self.out(attended.transpose(1, 2).reshape(x.shape)))
        return x + self.down(self.at("hidden", functional.gelu(self.up(self.second(x)))))


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def arguments(length, seed):
    generator = torch.Generator().manual_seed(seed)
    is_real = torch.arange(length) < torch.randint(1, length + 1, (2, 1), generator=generator)
    mask = torch.where(is_real, 0, torch.finfo(torch.float32).min)[:, None, None]
    return torch.randn(2, length, WIDTH, generator=generator), mask.expand(2, 1, length, length)


def altered(name):
    torch.manual_seed(0)
    return randomized(Layer(*CHANGES[name][:2]))


@pytest.mark.parametrize("name", CHANGES)
def test_one_change_to_a_layer_is_kept(name):
    stock = altered(name)
    model = copy.deepcopy(stock)
    report = fuse(model, skip_padding=None)
    assert ("" in [entry.name for entry in report.fused]) == CHANGES[name][2]
    is_varied = name != "nothing"
    assert (
        error(stock(*arguments(300, 0)), altered("nothing")(*arguments(300, 0))) > 2e-4
    ) == is_varied

    @settings(max_examples=4, derandomize=True, deadline=None, database=None)
    @given(st.integers(3, 300), st.integers(0, 99))
    @example(300, 0)
    @example(32, 0)
    def compare(length, seed):
        given = arguments(length, seed)
        with kernel_calls() as calls:
            assert error(model(*given), stock(*given)) < 2e-5
        assert ("attention" in calls) == CHANGES[name][2]

    compare()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a scale by the length", "depends on the exact size"),
        ("a window when long", "where the length > 32"),
        ("a cap", "in one native call"),
        ("a clamp when long", "its scores are more than"),
        ("keys rolled", "no step has its aten.roll"),
    ],
)
def test_in_int8_and_in_the_report(name, words):
    model = altered(name)
    assert words in str(quantize(model))
    own = copy.deepcopy(model)
    unfuse(own)
    for length in (256, 20):
        assert error(model(*arguments(length, 0)), own(*arguments(length, 0))) < 3e-3


@pytest.mark.parametrize("shape", [(), (9,), (9, 9), (HEADS, 9, 9), (2, 1, 1, 9)])
def test_a_mask_of_any_rank(shape):
    stock, x = altered("nothing"), arguments(9, 0)[0]
    model = copy.deepcopy(stock)
    quantize(model, skip_padding=True)
    mask = torch.randn(shape)
    with kernel_calls() as calls:
        assert error(model(x, mask), stock(x, mask)) < 0.03
    assert calls == ["run_program"]


def test_a_mask_that_is_wider_than_the_keys():
    """As Transformers 4.46 has it."""

    class Sliced(Layer):
        def forward(self, x, attention_mask):
            return super().forward(x, attention_mask[:, :, :, : x.shape[1]])

    stock = randomized(Sliced("q", lambda q: q))
    model, (x, mask) = copy.deepcopy(stock), arguments(9, 0)
    quantize(model)
    with kernel_calls() as calls:
        found = model(x, functional.pad(mask, (0, 1), value=-1e30))
    assert calls == ["run_program"]
    assert error(found, stock(x, mask)) < 0.03


def test_an_attention_function_that_drops_keys_once_the_cache_is_long():
    usual = transformers.AttentionInterface()["sdpa"]

    def recent(module, q, k, v, mask, **options):
        if k.shape[2] > 12 and q.shape[2] == 1:
            k, v = k[:, :, -2:], v[:, :, -2:].flip(2)
        return usual(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("recent", recent)
    stock = architectures.build("llama", attn_implementation="recent")
    model = copy.deepcopy(stock)
    quantize(model)
    tokens, results = architectures.inputs_for(stock)["input_ids"][:1], []
    for each in (stock, model):
        cache = transformers.DynamicCache()
        parts = tokens[:, :9], *tokens[:, 9:].split(1, 1)
        results.append(torch.cat([each(part, past_key_values=cache)[0] for part in parts], 1))
        assert cache.get_seq_length() == tokens.shape[1]
    assert error(results[1], results[0]) < 0.05


class Gated(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(8, 16), nn.Linear(8, 16)
        self.down_proj, self.act_fn, self.change = nn.Linear(16, 8), nn.SiLU(), change

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.change(self.up_proj(x)))


class Rms(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.eps, self.change = nn.Parameter(torch.ones(8)), 1e-6, change

    def forward(self, x):
        return (
            self.change(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)) * self.weight
        )


class Product(nn.Linear):
    def __init__(self, change):
        super().__init__(8, 8)
        self.change = change

    def forward(self, x):
        return self.change(super().forward(x))


@pytest.mark.parametrize("kind", [Gated, Rms, Product])
@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        (lambda y: y, True),
        (lambda y: y.clamp(max=1e6), False),
        (lambda y: y * 2 if y.shape[-2] > 32 else y, False),
    ],
)
def test_a_smaller_module_is_known_by_its_operations_too(kind, change, is_taken):
    model = kind(change).eval()
    report = quantize(model) if kind is Product else fuse(model)
    assert bool(report.quantized or report.fused) == is_taken
    assert bool(report.left_in_float or report.skipped) != is_taken
