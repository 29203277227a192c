"""Tiny encoders as PyTorch's exporters write them, and a batch with every kind of padding."""

import collections
import functools
import io

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

from tiny_models import TEXT

MASK = np.array(
    [[1] * 12, [1] * 4 + [0] * 8, [0] * 9 + [1] * 3, [1, 1, 0, 0, 1, 0] * 2, [0] * 12], np.int64
)
REAL = MASK == 1
INPUTS = {"ids": np.random.default_rng(0).integers(3, 99, MASK.shape), "mask": MASK}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SETTINGS = {
    "ModernBert": TOKENS
    | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "Qwen3": {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False},
    "Gemma2": {"num_key_value_heads": 2, "head_dim": 12, "use_cache": False}
    | {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "GPTNeoX": {"use_cache": False},
    "GPT2": TOKENS | {"use_cache": False},
    "SiglipText": TOKENS,
    "T5Encoder": {"d_kv": 12, "d_ff": 80},
}


def export(module, inputs, opset=17, dynamo=False):
    """With dynamic first and second axes, and weights that are large enough to matter."""
    torch.manual_seed(1)
    for parameter in module.eval().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    options = {"opset_version": opset, "input_names": list(inputs), "dynamo": dynamo}
    if dynamo:
        shapes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * len(inputs)
        return torch.onnx.export(
            module, arguments, dynamic_shapes=shapes, verbose=False, **options
        ).model_proto
    axes = {name: {0: "B", 1: "T"} for name in inputs}
    torch.onnx.export(module, arguments, file := io.BytesIO(), dynamic_axes=axes, **options)
    return onnx.load_model_from_string(file.getvalue())


class Encoder(nn.Module):
    """`extra` names one more of its results to return."""

    def __init__(self, name, implementation, extra=None):
        super().__init__()
        torch.manual_seed(0)
        kind = getattr(transformers, name if "For" in name else f"{name}Model", None)
        if kind is None:
            pytest.skip(f"Transformers {transformers.__version__} has no {name}")
        settings = TEXT | SETTINGS.get(name, {})
        self.model = kind(kind.config_class(**settings, attn_implementation=implementation))
        self.extra = extra

    def forward(self, ids, mask):
        options = (
            {f"output_{self.extra}": True} if self.extra in ("hidden_states", "attentions") else {}
        )
        results = self.model(input_ids=ids, attention_mask=mask, **options)
        if self.extra is None:
            return results[0]
        if options:
            return results[0], *results[self.extra][:2]
        return results[0], results[self.extra]


@functools.cache
def exported(name, implementation="eager", opset=17, dynamo=False, extra=None):
    return export(Encoder(name, implementation, extra), INPUTS, opset, dynamo)


def node_counts(model):
    return collections.Counter(node.op_type for node in model.graph.node)


def is_packed(report):
    details = {entry.detail for entry in report.fused if entry.kind == "Attention"}
    return details == {"on the real tokens alone"}
