"""Encoders with any head, and the padded batches that they are given."""

import contextlib
import copy
import functools
from unittest import mock

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.bert.modeling_bert import BertLayer

import onepass
from onepass import _core
from onepass.torch import quantize
from tiny_models import HEADS, TEXT
from torch_helpers import randomized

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
