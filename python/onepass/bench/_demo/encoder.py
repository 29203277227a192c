"""A small BERT-like encoder with random weights, as an exporter would write it."""

from typing import Any

import numpy as np
import onnx

LAYERS, WIDTH, HEADS, VOCABULARY = 4, 384, 12, 1000
_LOUD_CHANNELS, _LOUDNESS = 3, 15

_HEAD = """<ir_version: 10, opset_import: ["": 17]>
encoder (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
    => (float[batch, tokens, {width}] x{layers}) {{
  embedded = Gather(table, input_ids)
  x0 = LayerNormalization(embedded, gamma_0, beta_0)
  wide_mask = Unsqueeze(attention_mask, middle)
  real = Cast<to = 1>(wide_mask)
  padding = Sub(one, real)
  mask = Mul(padding, lowest)"""

_LAYER = """
  q{n}_heads = Reshape(q{n}, split)  q{n}_t = Transpose<perm = [0, 2, 1, 3]>(q{n}_heads)
  k{n}_heads = Reshape(k{n}, split)  k{n}_t = Transpose<perm = [0, 2, 3, 1]>(k{n}_heads)
  v{n}_heads = Reshape(v{n}, split)  v{n}_t = Transpose<perm = [0, 2, 1, 3]>(v{n}_heads)
  scores{n} = MatMul(q{n}_t, k{n}_t)
  scaled{n} = Div(scores{n}, root)
  masked{n} = Add(scaled{n}, mask)
  shares{n} = Softmax<axis = -1>(masked{n})
  mixed{n} = MatMul(shares{n}, v{n}_t)
  mixed{n}_t = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
  joined{n} = Reshape(mixed{n}_t, join)
  {output}
  first_sum{n} = Add(output{n}, x{previous})
  hidden{n} = LayerNormalization(first_sum{n}, gamma_hidden{n}, beta_hidden{n})
  {up}
  narrowed{n} = Div(up{n}, root_two)  erf{n} = Erf(narrowed{n})  raised{n} = Add(erf{n}, one)
  doubled{n} = Mul(up{n}, raised{n})  gelu{n} = Mul(doubled{n}, half)
  {down}
  second_sum{n} = Add(down{n}, hidden{n})
  x{n} = LayerNormalization(second_sum{n}, gamma_{n}, beta_{n})"""


def build() -> onnx.ModelProto:
    """Its first norm makes a few channels large, as training does."""
    random = np.random.default_rng(0)
    floats: dict[str, Any] = {"table": random.normal(size=(VOCABULARY, WIDTH))}
    floats |= {"one": 1, "half": 0.5, "root_two": 2**0.5, "root": (WIDTH / HEADS) ** 0.5}
    floats["lowest"] = np.finfo(np.float32).min

    def linear(name: str, rows: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        floats[f"{name}_weight"] = random.normal(0, 0.5 * inputs**-0.5, (inputs, outputs))
        floats[f"{name}_bias"] = random.normal(0, 0.02, outputs)
        product = f"{name}_product = MatMul({rows}, {name}_weight)"
        return f"\n  {product}  {name} = Add({name}_bias, {name}_product)"

    text = _HEAD.format(width=WIDTH, layers=LAYERS)
    for n in range(1, LAYERS + 1):
        text += "".join(linear(f"{letter}{n}", f"x{n - 1}") for letter in "qkv")
        text += _LAYER.format(
            n=n,
            previous=n - 1,
            output=linear(f"output{n}", f"joined{n}"),
            up=linear(f"up{n}", f"hidden{n}", outputs=4 * WIDTH),
            down=linear(f"down{n}", f"gelu{n}", inputs=4 * WIDTH),
        )
    for norm in (*range(LAYERS + 1), *(f"hidden{n}" for n in range(1, LAYERS + 1))):
        floats[f"gamma_{norm}"] = random.normal(1, 0.1, WIDTH)
        floats[f"beta_{norm}"] = random.normal(0, 0.1, WIDTH)
    floats["gamma_0"][:_LOUD_CHANNELS] *= _LOUDNESS
    shapes = {"middle": [1, 2], "split": [0, 0, HEADS, WIDTH // HEADS], "join": [0, 0, WIDTH]}
    arrays = {name: np.asarray(value, np.float32) for name, value in floats.items()}
    arrays |= {name: np.array(value, np.int64) for name, value in shapes.items()}
    model = onnx.parser.parse_model(text + "}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model


def batches() -> dict[str, dict[str, Any]]:
    """Inputs, by what a table calls them."""
    random = np.random.default_rng(1)

    def batch(*lengths: int) -> dict[str, Any]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        return {"input_ids": random.integers(VOCABULARY, size=mask.shape), "attention_mask": mask}

    return {"1 x 16": batch(16), "8 x 64": batch(*[64] * 8), "padded": batch(*range(8, 65, 8))}
