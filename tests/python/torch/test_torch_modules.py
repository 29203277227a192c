"""The drop-in modules against their stock namesakes."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

import onepass.torch
from onepass.torch._ops import packing
from torch_helpers import kernel_calls, quantized, randomized

pytestmark = pytest.mark.usefixtures("no_grad")


def pair(name, *args, **options):
    stock = randomized(getattr(nn, name)(*args, **options))
    ours = getattr(onepass.torch.nn, name)(*args, **options).eval()
    ours.load_state_dict(stock.state_dict())
    return stock, ours


@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("LayerNorm", [16], {}, (3, 16)),
        ("LayerNorm", [(3, 16)], {"bias": False, "eps": 0.1}, (2, 3, 16)),
        ("LayerNorm", [16], {"elementwise_affine": False}, (16,)),
        ("RMSNorm", [16], {}, (3, 16)),
        ("RMSNorm", [16], {}, (2, 3, 4, 16)),
        ("GroupNorm", [2, 6], {}, (2, 6, 5)),
        ("GroupNorm", [2, 6], {"affine": False}, (2, 6, 4, 5)),
        ("InstanceNorm1d", [6], {"affine": True}, (6, 9)),
        ("InstanceNorm2d", [6], {}, (2, 6, 4, 5)),
        ("InstanceNorm3d", [6], {}, (2, 6, 2, 3, 4)),
    ],
)
def test_norms(name, args, options, shape, dtype):
    stock, ours = (m.to(getattr(torch, dtype)) for m in pair(name, *args, **options))
    dense = torch.randn(shape).to(getattr(torch, dtype))
    for x in (
        dense,
        dense * 1e-3,
        dense.movedim(1 % len(shape), -1).contiguous().movedim(-1, 1 % len(shape)),
    ):
        with kernel_calls() as calls:
            y = ours(x)
        assert len(calls) == 1
        tolerance = 8 * torch.finfo(x.dtype).eps
        assert_close(y, stock(x), rtol=tolerance, atol=tolerance, check_stride=True)


def test_other_types_devices_and_bad_input_run_the_stock_code():
    stock, ours = pair("LayerNorm", 16)
    x = torch.randn(3, 16)
    with kernel_calls() as calls:
        assert torch.equal(ours(x.bfloat16()), stock(x.bfloat16()))
        assert torch.equal(ours.double()(x.double()), stock.double()(x.double()))
        assert ours.to("meta")(x.double().to("meta")).is_meta
    assert not calls
    for module, bad in (
        (onepass.torch.nn.LayerNorm(16, elementwise_affine=False), torch.randn(3, 8)),
        (onepass.torch.nn.LSTM(4, 6), torch.randn(3, 2, 5)),
        (onepass.torch.nn.GRUCell(4, 6), torch.randn(3, 5)),
    ):
        with pytest.raises(RuntimeError):
            module(bad)
    with pytest.raises(ValueError, match="LSTM: quantize must be None or 'int8', got 'int4'"):
        onepass.torch.nn.LSTM(4, 6, quantize="int4")


def initial(module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    h = torch.randn(count, *batch, module.proj_size or module.hidden_size)
    return (h, torch.randn(count, *batch, module.hidden_size)) if isinstance(module, nn.LSTM) else h


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        ("LSTM", {"num_layers": 2, "proj_size": 5, "bias": False}),
        ("LSTM", {"bidirectional": True, "proj_size": 5}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("GRU", {"bias": False, "batch_first": True}),
    ],
)
def test_recurrent_layers(name, options):
    stock, ours = pair(name, 7, 20, **options)
    ours.flatten_parameters()
    x = torch.randn(4, 4, 7)
    unsorted = rnn.pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False)
    for given, batch in (
        (x, [4]),
        (x[0], []),
        (unsorted, [4]),
        (rnn.pack_padded_sequence(x, [4, 4, 2, 1]), [4]),
    ):
        for hx in (None, initial(stock, *batch)):
            with kernel_calls() as calls:
                result = ours(given, hx)
            assert len(calls) == stock.num_layers
            assert_close(result, stock(given, hx))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_cells(name, batch):
    stock, ours = pair(name, 7, 20, bias=not batch)
    x, state = torch.randn(*batch, 7), None
    for _ in range(2):
        with kernel_calls() as calls:
            result = ours(x, state)
        assert len(calls) == 1
        assert_close(result, state := stock(x, state))


def test_packed_weights_follow_every_change():
    stock, ours = pair("LSTM", 4, 6)
    x = torch.randn(3, 2, 4)

    def step(module):
        with torch.enable_grad():
            module(x)[0].sum().backward()
        torch.optim.Adam(module.parameters(), 0.1, fused=True).step()

    other = randomized(nn.LSTM(4, 6)).state_dict()
    for change in (
        lambda m: m.load_state_dict(other),
        step,
        lambda m: m.weight_hh_l0[3, 1].add_(1),
        lambda m: m.weight_ih_l0.data.mul_(2),
        lambda m: m.load_state_dict(copy.deepcopy(other), assign=True),
        lambda m: m.half().float(),
    ):
        before = ours(x)[0]
        change(stock), change(ours)
        assert not torch.equal(ours(x)[0], before)
        assert_close(ours(x), stock(x))
    y, (h, _) = ours.bfloat16()(x.bfloat16())
    assert y.dtype == h.dtype == torch.bfloat16
    assert_close(y.float(), stock(x)[0], rtol=0, atol=0.03)


def test_weights_are_packed_once_and_freed_with_the_module():
    gc.collect()
    before = set(packing._cache)
    with torch.inference_mode():
        module = onepass.torch.nn.GRU(4, 6)
        module(torch.randn(3, 2, 4))
        (key,) = set(packing._cache) - before
        first = packing._cache[key]
        module(torch.randn(3, 2, 4))
    assert packing._cache[key] is first
    del module
    gc.collect()
    assert key not in packing._cache


def test_training_and_autocast_run_the_stock_code():
    stock, ours = pair("LSTM", 4, 6, 2, dropout=0.5)
    x = torch.randn(3, 2, 4)
    with kernel_calls() as calls:
        with torch.enable_grad():
            assert ours(x)[0].grad_fn is not None
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(
                onepass.torch.nn.GRUCell(4, 6)(x[0]).dtype.itemsize,
                nn.GRUCell(4, 6)(x[0]).dtype.itemsize,
            )
        assert not torch.equal(ours.train()(x)[0], stock(x)[0])
    assert not calls


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_int8_is_no_worse_than_pytorchs_and_converts_it(name):
    options = {} if name.endswith("Cell") else {"num_layers": 2, "bidirectional": True}
    stock, other = (getattr(nn, name)(32, 48, **options).eval() for _ in range(2))
    x = torch.randn(8, 32) if name.endswith("Cell") else torch.randn(20, 8, 32)
    theirs, converted, ours = quantized(stock), quantized(stock), copy.deepcopy(stock)
    assert onepass.torch.fuse(ours, quantize="int8").fused[0].detail.endswith("in int8")
    assert onepass.torch.fuse(converted).fused[0].detail.endswith("in int8")

    def error(module, exact=stock):
        return (first(module(x)) - first(exact(x))).norm()

    with kernel_calls() as calls:
        assert 0 < error(ours) < error(converted) < error(theirs)
    assert len(calls) == 2 * options.get("num_layers", 1)
    assert_close(copy.deepcopy(converted)(x), converted(x))
    converted.load_state_dict(quantized(other).state_dict())
    assert error(converted, other) < 2 * error(theirs)
    onepass.torch.unfuse(converted)
    assert type(converted) is type(theirs)
