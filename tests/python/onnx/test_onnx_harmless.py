"""The pass leaves all that it does not fuse as it was, at a cost in proportion."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onepass.onnx
from helpers import normal, run_python
from onnx_helpers import (
    IS_OLDER_RUNTIME,
    assert_agree,
    fused_kinds,
    model_of,
    node_cases,
    random_inputs,
    session,
)

ROWS = "(float[N, 8] x) => (float[N, 8] y)"
NORM = "n = LayerNormalization(x, g)"


def assert_untouched(model):
    fused, report = onepass.onnx.fuse(model)
    assert not report.fused
    assert fused == model


def declare(model, name, shape, kind=1):
    model.graph.value_info.append(helper.make_tensor_value_info(name, kind, shape))


def test_a_wrongly_declared_size_does_not_become_a_constant():
    body = """h = Relu(x) s = Shape(h) end = Gather(s, one) y = Slice(table, zero, end)"""
    model = model_of(
        "(float[N, T] x) => (int64[M] y)", body, table=[10, 11, 12, 13], zero=[0], one=[1]
    )
    declare(model, "h", ["N", 1])
    assert_untouched(model)


def test_a_declared_size_does_not_become_an_epsilon():
    body = """h = Compress<axis=1>(x, keep) s = Shape(h) size = Gather(s, one) e = Cast<to=1>(size)
        p = Mul(x, x) m = ReduceMean(p, last) v = Add(m, e) r = Sqrt(v) y = Div(x, r)"""
    model = model_of(ROWS, body, keep=[True] * 3, one=[1], last=[-1])
    declare(model, "h", ["N", 1])
    assert_untouched(model)


def test_a_size_of_minus_one_is_unknown():
    body = """p = Pad(x, pads) s = Shape(p) end = Gather(s, one) rows = Slice(table, zero, end)
        t = Add(p, rows) y = LayerNormalization(t, g)"""
    constants = {"pads": [0, 0, 0, 0, 2, 0], "zero": [0], "one": [1], "g": normal(8)}
    model = model_of(
        "(float[1, T, 8] x) => (float[1, U, 8] y)", body, table=normal((9, 8)), **constants
    )
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    fused, report = onepass.onnx.fuse(model)
    assert (len(report.fused), fused.graph.input) == (1, model.graph.input)
    inputs = {"x": normal((1, 4, 8))}
    assert_agree(session(fused).run(None, inputs), session(model).run(None, inputs), 1e-5)


@pytest.mark.parametrize("as_node", [False, True])
def test_a_sparse_tensor_is_kept(as_node):
    model = model_of(ROWS, f"{NORM} y = Add(n, s)", g=normal(8))
    values, indices = numpy_helper.from_array(np.float32([5]), "s"), np.int64([3])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices, "i"), [8])
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    assert fused_kinds(model) == ["LayerNorm"]


def test_a_model_of_ir_version_3_stays_one():
    body = """c = Conv(x, w) b = BatchNormalization(c, v, v, v, v)
        t = Transpose<perm=[2, 0, 1]>(b) y = GRU<hidden_size=2>(t, r, r)"""
    weights = {"w": normal((2, 2, 1)), "v": np.ones(2), "r": normal((1, 6, 2))}
    signature = """(float[1, 2, 5] x, float[2, 2, 1] w, float[2] v, float[1, 6, 2] r)
        => (float[5, 1, 1, 2] y)"""
    model = model_of(signature, body, 11, **weights)
    model.ir_version = 3
    fused, report = onepass.onnx.fuse(model)
    assert (fused.ir_version, len(report.fused)) == (3, 1)
    onnx.checker.check_model(fused)
    running, inputs = session(fused), {"x": normal((1, 2, 5))}
    assert not running.get_overridable_initializers()  # So it can fold them.
    assert_agree(running.run(None, inputs), session(model).run(None, inputs), 1e-5)


def test_a_model_that_ends_in_a_map():
    model = model_of("(float[N, 2] x) => ()", NORM, g=normal(2))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.node.append(
        helper.make_node("ZipMap", ["n"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[4, 7])
    )
    scores = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, None))
    model.graph.output.append(helper.make_value_info("y", helper.make_sequence_type_proto(scores)))
    fused, report = onepass.onnx.fuse(model)
    assert (len(report.fused), fused.graph.output) == (1, model.graph.output)
    (found,), (expected,) = (session(m).run(None, random_inputs(model)) for m in (fused, model))
    assert found == [pytest.approx(row, abs=1e-5) for row in expected]


HALVES = "(float16[N, 8] x) => (float16[N, 8] y)"
HALF_WEIGHTS = {"w": normal((8, 8)).astype(np.float16), "g": normal(8).astype(np.float16)}


@pytest.mark.parametrize(
    "norm",
    [
        "n = LayerNormalization(m, g)",
        "f = Cast<to=1>(m) h = Cast<to=1>(g) o = LayerNormalization(f, h) n = Cast<to=10>(o)",
        "f = Cast<to=1>(m) e = Erf(f) o = LayerNormalization(e, wide) n = Cast<to=10>(o)",
    ],
)
def test_a_norm_between_float16_products(norm):
    body = f"m = MatMul(x, w) {norm} y = MatMul(n, w)"
    model = model_of(HALVES, body, wide=normal(8), **HALF_WEIGHTS)
    assert fused_kinds(model, tolerance=3e-3) == ["LayerNorm"]


def test_a_stored_node_with_dtype_is_repaired():
    ours = 'n, a, b = ai.onepass.LayerNorm<dtype="float16", outputs="y">(m, g)'
    stored, plain = (
        model_of(HALVES, f"m = MatMul(x, w) {norm} y = MatMul(n, w)", **HALF_WEIGHTS)
        for norm in (ours, "n = LayerNormalization(m, g)")
    )
    repaired, report = onepass.onnx.fuse(stored)
    assert "repaired" in str(report)
    inputs = random_inputs(plain)
    assert_agree(session(repaired).run(None, inputs), session(plain).run(None, inputs), 3e-3)
    assert_untouched(repaired)


def test_the_steps_of_an_unrolled_cell_share_their_weights():
    step = """a{n} = Gemm<transB=1>(h{k}, r, b) e{n} = Gemm<transB=1>(x, w) z{n} = Add(a{n}, e{n})
        zi{n}, zf{n}, zg{n}, zo{n} = Split<axis=1, num_outputs=4>(z{n})
        i{n} = Sigmoid(zi{n}) f{n} = Sigmoid(zf{n}) o{n} = Sigmoid(zo{n}) g{n} = Tanh(zg{n})
        k{n} = Mul(c{k}, f{n}) d{n} = Mul(i{n}, g{n}) c{n} = Add(k{n}, d{n}) t{n} = Tanh(c{n})
        h{n} = Mul(o{n}, t{n}) """
    body = "".join(step.format(k=k, n=k + 1) for k in range(10))
    signature = "(float[N, 64] x, float[N, 64] h0, float[N, 64] c0) => (float[N, 64] h10)"
    weights = {"w": normal((256, 64)) / 8, "r": normal((256, 64), seed=1) / 8, "b": normal(256)}
    model = model_of(signature, body, **weights)
    assert fused_kinds(model) == ["LSTMCell"] * 10
    assert onepass.onnx.fuse(model)[0].ByteSize() < 1.01 * model.ByteSize()


def test_branches_share_their_weights_and_keep_their_names():
    def branch(name):
        return f"{name} () => (float[3, 1, 2, 8] z) {{ z = GRU<hidden_size=8>(x, w, w) }}"

    body = f"y = If<then_branch={branch('a')}, else_branch={branch('b')}>(flag)"
    signature = "(float[3, 2, 8] x, bool flag) => (float[3, 1, 2, 8] y)"
    model = model_of(signature, body, w=normal((1, 24, 8)))
    assert fused_kinds(model) == ["GRU", "GRU"]
    fused, _ = onepass.onnx.fuse(model)
    assert len(fused.graph.initializer) == 1
    assert [a.g.output[0].name for a in fused.graph.node[0].attribute] == ["z", "z"]


def test_many_branches_with_one_inner_name():
    branch = "b () => (float[N, 8] z) { z = Neg(x) }"
    body = " ".join(f"y{k} = If<then_branch={branch}, else_branch={branch}>(c)" for k in range(300))
    assert_untouched(model_of("(float[N, 8] x, bool c) => (float[N, 8] y0)", body))


def test_metadata_and_unused_parts_are_kept():
    body = "s = Add(x, x) idle = Neg(x) y = LayerNormalization(s, g)"
    model = model_of(ROWS, body, g=normal(8), spare=normal(2))
    graph = model.graph
    for index, owner in enumerate((graph.node[0], graph.node[2], graph.output[0], graph, model)):
        owner.metadata_props.add(key=f"key {index}", value="value")
    fused = onepass.onnx.fuse(model)[0]
    idle, ours = fused.graph.node
    assert [entry.key for entry in ours.metadata_props] == ["key 0", "key 1"]
    assert (idle, fused.metadata_props) == (graph.node[1], model.metadata_props)
    for field in ("input", "output", "initializer", "metadata_props"):
        assert getattr(fused.graph, field) == getattr(graph, field)


def test_shapes_are_followed_through_functions():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        test (float[8, N] x, float[8] g) => (float[N, 8] y) {
            t = own.turn<order=[1, 0]>(x) s = Add(t, t) y = LayerNormalization(s, g) }
        <domain: "own", opset_import: ["": 18]>
        turn <order> (a) => (b) { b = Transpose<perm: ints = @order>(a) }""")
    assert fused_kinds(model) == ["AddLayerNorm"]
    assert onepass.onnx.fuse(model)[0].functions == model.functions


MODULES = """add batch_normalization castlike clip compress concat constant constantofshape cumsum
    einsum expand flatten gather gelu gemm identity if_ instance_normalization layernormalization
    loop matmul nonzero pad rangeop reducemean reshape rmsnormalization scan sequenceinsert shape
    slice softmax split splittosequence squeeze tile topk transpose unique unsqueeze where"""
PATTERNS = [
    "s = Add(x, x) y = LayerNormalization(s, g)",
    "p = Mul(x, x) m = ReduceMean(p, last) e = Add(m, epsilon) r = Sqrt(e) n = Div(x, r)"
    " y = Mul(n, g)",
    "b = Add(x, g) p = Sigmoid(b) a = Mul(b, p) y = Mul(a, x)",
    "p = Mul(x, x) m = ReduceMax(p, last) e = Add(m, epsilon) r = Sqrt(e) y = Div(x, r)",
]


@pytest.fixture(scope="module")
def official():
    """ONNX's node tests that ONNX Runtime can run in opset 23, with their inputs."""
    op_types = {name.replace("_", "").removesuffix("op") for name in MODULES.split()}
    groups = {}
    for case in sorted(node_cases(MODULES.split()), key=lambda case: case.name):
        op_type = case.model.graph.node[-1].op_type.lower()
        if op_type in op_types and all(isinstance(a, np.ndarray) for a in case.data_sets[0][0]):
            groups.setdefault(op_type, []).append(case)
    return list(groups.values())


def random_part(chance, official, prefix):
    """A node test's graph, some of whose inputs are constants, and perhaps a pattern after it."""
    case = chance.choice(chance.choice(official))
    graph, inputs = onnx.compose.add_prefix_graph(case.model.graph, prefix), {}
    for info, array in zip(list(graph.input), case.data_sets[0][0], strict=True):
        if chance.random() < 0.5:
            graph.initializer.append(numpy_helper.from_array(array, info.name))
            graph.input.remove(info)
        else:
            inputs[info.name] = array
    result = case.data_sets[0][1][0]
    is_rows = isinstance(result, np.ndarray) and result.dtype == np.float32 and result.ndim
    if is_rows and result.size and np.isfinite(result).all() and chance.random() < 0.6:
        constants = {"g": normal(result.shape[-1]), "last": [-1], "epsilon": 0.01}
        pattern = model_of("() => ()", chance.choice(PATTERNS), **constants).graph
        for tensor in pattern.initializer:
            tensor.name = f"{prefix}own {tensor.name}"
        for node in pattern.node:
            for ends in (node.input, node.output):
                ends[:] = [graph.output[0].name if v == "x" else f"{prefix}own {v}" for v in ends]
        graph.node.extend(pattern.node)
        graph.initializer.extend(pattern.initializer)
        if chance.random() < 0.5:
            graph.value_info.append(graph.output[0])
        graph.output[0].name = f"{prefix}own y"
    return graph, inputs


def test_random_graphs_keep_their_results_and_all_that_is_not_fused(official):
    counts = {"fused": 0, "equal": 0}
    for seed in range(150):
        chance, model, inputs = random.Random(seed), model_of("() => ()", "", 23), {}
        for index in range(chance.randint(1, 3)):
            graph, given = random_part(chance, official, f"{index} ")
            model.graph.MergeFrom(graph)
            inputs |= given
        try:
            expected = session(model, optimize=False, threads=1).run(None, inputs)
        except Exception:  # A type or an opset that ONNX Runtime lacks.
            continue
        fused, report = onepass.onnx.fuse(model)
        counts["fused" if report.fused else "equal"] += 1
        assert report.fused or fused == model, seed
        assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
        kept = [node for node in fused.graph.node if not node.name.startswith("onepass_")]
        assert all(node in model.graph.node for node in kept), seed
        found = session(fused, optimize=False, threads=1).run(None, inputs)
        for a, b in zip(found, expected, strict=True):
            if isinstance(b, np.ndarray) and b.dtype.kind == "f":
                assert_agree([a], [b], 1e-4)
            else:
                np.testing.assert_equal(a, b, err_msg=f"seed {seed}")
    assert min(counts.values()) >= 30, counts


def costly_models():
    def chain(step, count=40):
        return " ".join(step.format(k=k, n=k + 1) for k in range(count))

    doubled = chain("c{n} = Concat<axis=0>(c{k}, c{k})")
    norm = "g = Slice(c40, zero, eight) n = LayerNormalization(x, g) y = Softmax(n)"
    bounds = {"zero": [0], "eight": [8]}
    yield model_of(ROWS, f"{doubled} {norm}", c0=normal(8), **bounds), ""
    body = f"{doubled} y = Reshape(x, c40)"
    yield model_of(ROWS, body, c0=[1]), "" if IS_OLDER_RUNTIME else "over 64 axes"
    body = f"{doubled} s = Slice(c40, zero, two) y = Reshape(x, s)"
    yield model_of(ROWS, body, c0=[-1, 8], zero=[0], two=[2]), ""
    tiled = "r = Range(one, many, one) t = Tile(r, times) g = Slice(t, zero, eight)"
    sizes = {"one": 1.0, "many": 1e9, "times": [1000]}
    yield model_of(ROWS, f"{tiled} {NORM} y = Softmax(n)", **sizes, **bounds), ""
    yield model_of(ROWS, "y, z = Split<num_outputs=2000000000>(x)"), "has fewer"
    signature = "(float[N, 8] x, int64[100000000] s) => (float[N, 8] y)"
    yield model_of(signature, "y = Reshape(x, s)"), "over 64 axes"
    body = f"{chain('c{n} = Gather(c{k}, c{k})')} y = Neg(x)"
    yield model_of(ROWS, body, c0=[[0]]), "is 32" if np.__version__ < "2" else "over 64 axes"
    wide = chain("c{n} = ConstantOfShape(s{k}) n{n} = LayerNormalization(x, c{n})")
    sizes = {f"s{k}": [10_000_000 + k] for k in range(40)}
    yield model_of("(float[N, D] x) => (float[N, D] n40)", wide, **sizes), ""
    functions = chain(
        '<domain: "own", opset_import: ["": 18, "own": 1]>'
        " f{n} (a) => (c) {{ b = own.f{k}(a) c = own.f{k}(b) }}",
        30,
    )
    text = f"""<ir_version: 10, opset_import: ["": 18, "own": 1]> test {ROWS} {{ y = own.f30(x) }}
        <domain: "own", opset_import: ["": 18]> f0 (a) => (b) {{ b = Neg(a) }} {functions}"""
    yield onnx.parser.parse_model(text), "its functions expand"
    model = model_of(ROWS, "y = Add(x, s)")
    parts = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10**9, 8]))
    yield model, "its sparse tensors"
    model = model_of(ROWS, f"{NORM} y = Neg(n)", g=normal(8))
    model.graph.initializer[0].dims[0] = 10**11
    yield model, "cut short"


def test_small_costly_files_are_refused_or_skipped_within_a_gibibyte(tmp_path):
    causes = []
    for index, (model, cause) in enumerate(costly_models()):
        assert model.ByteSize() < 8000
        onnx.save(model, tmp_path / f"{index}.onnx")
        causes.append(cause)
    run_python(f"""
        import contextlib, io, resource
        import onepass.onnx
        from onepass._cli import main
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        for index, cause in enumerate({causes!r}):
            path = f"{tmp_path}/{{index}}.onnx"
            for command in ("fuse", "quantize"):
                with contextlib.redirect_stderr(io.StringIO()) as errors:
                    status = main([command, path, path + "2"])
                assert status == bool(cause), (index, errors.getvalue())
                assert cause in errors.getvalue(), errors.getvalue()
    """)
