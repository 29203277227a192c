"""Times `onepass fuse` on stacks of pre-norm blocks, to show that its cost is linear.

python bench/onnx_scaling.py [blocks ...]
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from onepass._cli import main

BLOCK = """
    p{k} = Mul(x{k}, x{k}) m{k} = ReduceMean(p{k}, last) e{k} = Add(m{k}, epsilon) r{k} = Sqrt(e{k})
    n{k} = Div(x{k}, r{k}) s{k} = Mul(n{k}, gamma{k}) d{k} = MatMul(s{k}, weight{k})
    x{next} = Add(x{k}, d{k})"""


def stack(count: int) -> onnx.ModelProto:
    body = "".join(BLOCK.format(k=k, next=k + 1) for k in range(count))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        stack (float[N, 16] x0) => (float[N, 16] x{count})
        <int64[1] last = {{-1}}, float epsilon = {{1e-6}}> {{ {body} }}"""
    )
    random = np.random.default_rng(0)
    for k in range(count):
        for name, shape in ((f"gamma{k}", (16,)), (f"weight{k}", (16, 16))):
            array = random.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def seconds(count: int, folder: Path) -> float:
    """The least of three runs of the whole command, without Python's start."""
    onnx.save(stack(count), folder / "in.onnx")
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = main(["fuse", str(folder / "in.onnx"), str(folder / "out.onnx")])
        times.append(time.perf_counter() - start)
        if status or not output.getvalue().startswith(f"Fused {count}\n"):
            raise SystemExit(f"{count} blocks were not all fused: {output.getvalue()}")
    return min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", type=int, nargs="*", default=[30, 300, 3000])
    with tempfile.TemporaryDirectory() as temporary:
        for blocks in parser.parse_args().blocks:
            print(f"{blocks:6} blocks {seconds(blocks, Path(temporary)):7.2f} s", flush=True)
