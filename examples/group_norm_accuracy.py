"""Prints GroupNorm's largest error against float64 as the mean grows, beside the peers'.

pip install '.[peers]'
python examples/group_norm_accuracy.py
"""

from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
import torch

import onepass

SHAPE, GROUPS = (2, 320, 64, 64), 32
MEANS = (0, 10, 100, 1000, 10000)


def onnx_runtime(x: Any) -> Any:
    tensor, vector = f"float{list(SHAPE)}", f"float[{SHAPE[1]}]"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        norm ({tensor} x, {vector} gamma, {vector} beta) => ({tensor} y)
        {{ y = GroupNormalization<num_groups={GROUPS}>(x, gamma, beta) }}"""
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ones = torch.ones(SHAPE[1]).numpy()
    return torch.from_numpy(session.run(None, {"x": x.numpy(), "gamma": ones, "beta": 0 * ones})[0])


def channels_last(norm: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: norm(x.contiguous(memory_format=torch.channels_last))


def main() -> None:
    def eager(x: Any) -> Any:
        return torch.group_norm(x, GROUPS)

    contenders: dict[str, Callable[[Any], Any]] = {}
    for name, norm in {
        "onepass": lambda x: onepass.group_norm(x, GROUPS),
        "PyTorch eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
    }.items():
        contenders[f"{name}, channels-first"] = norm
        contenders[f"{name}, channels-last"] = channels_last(norm)
    contenders["ONNX Runtime"] = onnx_runtime

    noise = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    inputs = [noise + mean for mean in MEANS]
    print("| Mean |", " | ".join(map(str, MEANS)), "|")
    print("|---|" + "--:|" * len(MEANS))
    for name, contender in contenders.items():
        errors = (float((contender(x) - eager(x.double())).abs().max()) for x in inputs)
        print(f"| {name} |", " | ".join(f"{error:.1e}" for error in errors), "|")


if __name__ == "__main__":
    main()
