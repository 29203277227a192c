"""ONNX's own node tests, PyTorch's exporters, files and the command."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import onepass.onnx
from helpers import normal
from onepass._cli import main
from onnx_helpers import assert_agree, fused_kinds, model_of, node_cases, session

MODULES = [
    "layernormalization",
    "rmsnormalization",
    "groupnormalization",
    "instance_normalization",
    "lstm",
    "gru",
]


CASES = {case.name: case for case in node_cases(MODULES)}


def expected_count(name, arrays):
    if "peepholes" in name:
        return 0
    if "axis" not in name or "default" in name:
        return 1
    axis = name.split("axis")[1].removeprefix("_").replace("negative_", "-").split("_")[0]
    return int(int(axis) in (-1, arrays[0].ndim - 1))


@pytest.mark.parametrize("name", [name for name in CASES if "expanded" not in name])
def test_onnxs_own_node_tests(name):
    model, (arrays, expected) = copy.deepcopy(CASES[name].model), CASES[name].data_sets[0]
    for value, array in zip(model.graph.input[1:], arrays[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    del model.graph.input[1:]
    model.ir_version = 10
    fused, report = onepass.onnx.fuse(model)
    ours = [node for node in fused.graph.node if node.domain == "ai.onepass"]
    assert len(ours) == len(report.fused) == expected_count(name, arrays)
    assert_agree(session(fused).run(None, {model.graph.input[0].name: arrays[0]}), expected, 1e-5)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.group = nn.LayerNorm(8), nn.GroupNorm(2, 4)
        self.instance = nn.InstanceNorm1d(4, affine=True)
        self.wide, self.gate, self.up = nn.Linear(8, 16), nn.Linear(8, 8), nn.Linear(8, 8)
        self.gamma = nn.Parameter(torch.ones(8))
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        x = self.layer(x + self.gate(x))
        up, gate = self.wide(x).chunk(2, -1)
        total = x + up * functional.gelu(gate)
        x = self.gamma * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6))
        x = functional.silu(self.gate(x)) * self.up(x)
        return functional.silu(self.group(x)), self.instance(total).relu()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 6, 2, bidirectional=True), nn.GRU(12, 5)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def export(module, opset, dynamo):
    x = torch.randn(3, 4, 8)
    if dynamo:
        return torch.onnx.export(
            module.eval(), (x,), opset_version=opset, verbose=False
        ).model_proto
    file = io.BytesIO()
    axes = {"x": {0: "N"}}
    torch.onnx.export(
        module.eval(),
        (x,),
        file,
        opset_version=opset,
        dynamo=False,
        input_names=["x"],
        dynamic_axes=axes,
    )
    return onnx.load_model_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("opset", "dynamo"),
    [(11, False), (13, False), (17, False), (20, False), (18, True), (23, True)],
)
def test_both_exporters(opset, dynamo):
    assert fused_kinds(export(Everything(), opset, dynamo)) == [
        "AddLayerNorm",
        "GatedActivation",
        "AddRmsNorm",
        "GatedActivation",
        "GroupNorm",
        "GroupNorm",
    ]
    assert fused_kinds(export(Recurrent(), opset, dynamo)) == ["LSTM", "LSTM", "GRU"]


def test_weights_are_folded_across_scopes():
    body = """
        both = Constant<value=float[1, 8, 1] {0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8}>()
        y = If<then_branch = outer () => (float[3, 1, 2, 1] z) {
            low = Slice(both, zero, two, one) high = Slice(both, two, four, one)
            z = If<then_branch = inner () => (float[3, 1, 2, 1] h) {
                w = Concat<axis=1>(high, low) h = LSTM<hidden_size=1>(x, w, w)
            }, else_branch = other () => (float[3, 1, 2, 1] u) { u = Unsqueeze(x, one) }>(flag)
        }, else_branch = last () => (float[3, 1, 2, 1] v) { v = Unsqueeze(x, one) }>(flag)"""
    signature = "(float[3, 2, 1] x, bool flag) => (float[3, 1, 2, 1] y)"
    model = model_of(signature, body, zero=[0], one=[1], two=[2], four=[4])
    assert fused_kinds(model, {"flag": np.array(True)}) == ["LSTM"]
    outer = onepass.onnx.fuse(model)[0].graph.node[0].attribute[0].g
    inner = outer.node[0].attribute[0].g
    assert {*inner.node[0].input[1:]} <= {tensor.name for tensor in inner.initializer}


def stored(folder, **options):
    body = """noise = RandomNormalLike(x) s = Add(x, noise) n = LayerNormalization(s, g)
        y = MatMul(n, w)"""
    model = model_of(
        "(float[N, 512] x) => (float[N, 4] y)", body, g=normal(512), w=normal((512, 4))
    )
    onnx.save(model, folder / "in.onnx", **options)
    return folder / "in.onnx"


def test_the_command_with_external_data(tmp_path, capsys):
    source = stored(tmp_path, save_as_external_data=True, location="weights")
    (tmp_path / "out").mkdir()
    target = tmp_path / "out" / "fused.onnx"
    assert main(["fuse", str(source), str(target), "--check"]) == 0
    output = capsys.readouterr().out
    assert "1 AddLayerNorm" in output
    assert float(output.split("differs by at most ")[1].split(",")[0]) < 1e-4
    assert sorted(path.name for path in target.parent.iterdir()) == [
        "fused.onnx",
        "fused.onnx.data",
    ]
    for model in (source, onnx.load(source), onnx.load(source, load_external_data=False)):
        assert len(onepass.onnx.fuse(model)[1].fused) == 1
    assert main(["fuse", str(source), str(target)]) == 0
    assert session(onnx.load(target)).run(None, {"x": normal((2, 512))})[0].shape == (2, 4)


def test_bad_files_get_one_line_and_leave_the_output_alone(tmp_path, capsys):
    whole = stored(tmp_path).read_bytes()
    external = stored(tmp_path, save_as_external_data=True, location="weights").read_bytes()
    (tmp_path / "weights").write_bytes(b"short")
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    target.write_text("kept")
    for content in (
        b"",
        b"PK\x03\x04 an archive",
        b"some text\n",
        whole[:-3],
        whole[:900],
        whole[:2],
        external,
    ):
        source.write_bytes(content)
        assert main(["fuse", str(source), str(target)]) == 1
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert main(["fuse", str(tmp_path / "absent.onnx"), str(target)]) == 1
    assert target.read_text() == "kept"
    assert len(list(tmp_path.iterdir())) == 3


def test_bad_arguments_and_old_opsets():
    model = model_of("(float[2] x) => (float[2] y)", "y = Relu(x)", opset=10)
    assert "its opset is 10" in str(onepass.onnx.fuse(model)[1])
    with pytest.raises(ValueError, match="quantize must be None or 'int8', got 'int4'"):
        onepass.onnx.fuse(model, "int4")
    with pytest.raises(TypeError, match="must be a ModelProto or a path, got bytes"):
        onepass.onnx.fuse(b"")


def test_a_norm_that_onnx_runtimes_attention_fusion_needs_is_left():
    def head(name, order):
        return f"""{name}0 = MatMul(n, w{name}) {name}1 = Add({name}0, b{name})
            {name}2 = Reshape({name}1, heads) {name} = Transpose<perm={order}>({name}2)"""

    def norm(x, y):
        return f"""{y}0 = ReduceMean<axes=[-1]>({x}) {y}1 = Sub({x}, {y}0) {y}2 = Pow({y}1, root)
            {y}3 = ReduceMean<axes=[-1]>({y}2) {y}4 = Add({y}3, epsilon) {y}5 = Sqrt({y}4)
            {y}6 = Div({y}1, {y}5) {y}7 = Mul({y}6, g) {y} = Add({y}7, g)"""

    body = f"""{norm("x", "n")}
        {head("q", [0, 2, 1, 3])} {head("k", [0, 2, 3, 1])} {head("v", [0, 2, 1, 3])}
        m0 = Unsqueeze<axes=[1]>(mask) m1 = Unsqueeze<axes=[2]>(m0) m2 = Cast<to=1>(m1)
        m3 = Sub(unit, m2) m = Mul(m3, hidden)
        s0 = MatMul(q, k) s1 = Div(s0, root) s2 = Add(s1, m) s = Softmax<axis=3>(s2)
        c0 = MatMul(s, v) c1 = Transpose<perm=[0, 2, 1, 3]>(c0) c = Reshape(c1, joined)
        d0 = MatMul(c, wq) d = Add(d0, g) total = Add(d, n) {norm("total", "y")}"""
    weights = {f"w{k}": normal((8, 8), seed=ord(k)) for k in "qkv"} | {
        f"b{k}": normal(8) for k in "qkv"
    }
    numbers = {"epsilon": 1e-5, "unit": 1.0, "hidden": -10000.0, "root": 2.0, "g": normal(8)}
    shapes = {"heads": [0, 0, 2, 4], "joined": [0, 0, 8]}
    signature = "(float[B, T, 8] x, int64[B, T] mask) => (float[B, T, 8] y)"
    model = model_of(signature, body, 12, **weights, **numbers, **shapes)
    assert fused_kinds(model, {"mask": np.ones((3, 3), np.int64)}) == ["AddLayerNorm"]
    assert "ONNX Runtime's own Attention fusion needs it" in str(onepass.onnx.fuse(model)[1])
