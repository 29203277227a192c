"""Builds the AddRmsNorm + Cast + two-branch graph, fuses it to one node, and runs both.

pip install '.[onnx]'
python examples/onnx_quantization_graph.py
"""

import numpy as np
import onnx
import onnxruntime

import onepass.onnx

ROWS, WIDTH = 32, 1024


def branch(k: int) -> str:
    return f"""
        v{k} = Mul(y3, smooth{k})
        magnitudes{k} = Abs(v{k})
        absmax{k} = ReduceMax<keepdims=0>(magnitudes{k}, last)
        scale{k} = Div(absmax{k}, largest)
        y{k} = QuantizeLinear<axis=0, output_dtype=3>(v{k}, scale{k})"""


def build(random: np.random.Generator) -> onnx.ModelProto:
    rows = f"[N, {WIDTH}]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 11, opset_import: ["": 23]>
        unfused (float16{rows} x1, float16{rows} x2)
            => (int8{rows} y1, int8{rows} y2, float{rows} y3, float16{rows} x,
                float[N] scale1, float[N] scale2)
        <int64[1] last = {{-1}}, float largest = {{127}}>
        {{
            x = Add(x1, x2)
            y = RMSNormalization<epsilon=1e-6>(x, gamma)
            y3 = Cast<to=1>(y)
            {branch(1)}
            {branch(2)}
        }}""")
    for name, dtype in (("gamma", np.float16), ("smooth1", np.float32), ("smooth2", np.float32)):
        vector = random.uniform(0.5, 2, WIDTH).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(vector, name))
    return model


def main() -> None:
    random = np.random.default_rng(0)
    model = build(random)
    fused, report = onepass.onnx.fuse(model)
    print(report)
    print(len(model.graph.node), "nodes became", [node.op_type for node in fused.graph.node])

    inputs = {
        name: random.standard_normal((ROWS, WIDTH)).astype(np.float16) for name in ("x1", "x2")
    }
    before, after = (
        onnxruntime.InferenceSession(m.SerializeToString(), onepass.onnx.session_options()).run(
            None, inputs
        )
        for m in (model, fused)
    )
    # The unfused graph rounds x and y to float16 on the way, so a few results are off by one.
    for output, a, b in zip(model.graph.output, before, after, strict=True):
        print(f"{output.name:7} differs by at most {np.abs(a.astype(float) - b).max():.2g}")


if __name__ == "__main__":
    main()
