"""onepass and its peers in the same framework."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from onepass.bench._case import peer_weight_bits
from onepass.bench._models.workloads import NEW_TOKENS, Case, Inputs, Workload


class Runner(NamedTuple):
    size: int
    """The bytes of the stored weights."""
    forward: Callable[[Inputs], Any]
    """Returns the model's first output as a NumPy array, or None if the engine keeps it."""
    generation: Callable[[Case], Callable[[], Any] | None] = lambda _: None
    """Prepares the call that makes a case's tokens, if it can."""
    module: Any = None


Build = Callable[[int], Runner]
"""From a number of threads."""
Contender = Callable[[Workload, Path], Build | None]
"""It may write to the folder. None means that it does not take this kind of model."""


def _tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


def prefilled(model: Any, case: Case) -> tuple[str, Any]:
    """The cache of a case that resumes, with the name that this Transformers has for it."""
    output = model.base_model(torch.from_numpy(case.inputs["input_ids"][:, :-1]), use_cache=True)
    return next((name, output[name]) for name in ("cache", "past_key_values") if name in output)


def _generation(model: Any, case: Case) -> Callable[[], Any]:
    # No token ends the text. `min_new_tokens` would search the vocabulary at each step.
    options = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    options |= {"max_new_tokens": NEW_TOKENS, "num_beams": case.beams}
    generate = partial(model.generate, **_tensors(case.inputs), **options, do_sample=False)
    if not case.resumes:
        return generate
    name, cache = prefilled(model, case)
    return lambda: generate(**{name: copy.deepcopy(cache)})


def _in_pytorch(model: Any, folder: Path) -> Runner:
    torch.save(model.state_dict(), file := folder / "weights")
    size = file.stat().st_size
    file.unlink()
    return Runner(
        size,
        lambda inputs: model(**_tensors(inputs))[0].numpy(),
        partial(_generation, model),
        model,
    )


def _changed(change: Callable[[Any, Workload], object]) -> Contender:
    def contender(workload: Workload, folder: Path) -> Build:
        model = copy.deepcopy(workload.model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch.ao is deprecated.
            change(model, workload)
            runner = _in_pytorch(model, folder)
        return lambda _threads: runner

    return contender


def _eager(workload: Workload, folder: Path) -> Build:
    runner = _in_pytorch(workload.model, folder)
    return lambda _threads: runner


def _compiled(workload: Workload, folder: Path) -> Build:
    def build(_threads: int) -> Runner:
        # Inductor's code has its number of threads built in.
        torch.compiler.reset()
        model = copy.deepcopy(workload.model)
        runner = _in_pytorch(model, folder)
        is_seq2seq = model.config.is_encoder_decoder
        if is_seq2seq:
            model.get_encoder().compile()
        model.forward = torch.compile(model.forward, dynamic=True if is_seq2seq else None)
        return runner

    return build


def _torch_ao(model: Any, _: Workload) -> None:
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)


def _torchao(model: Any, _: Workload) -> None:
    from torchao import quantization

    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())


def _ours(model: Any, workload: Workload, *, calibrates: bool = False) -> None:
    import onepass.torch

    samples = list(map(_tensors, workload.calibration)) if calibrates else None
    skips = _has_padding(workload) or None
    onepass.torch.quantize(model, weights=workload.weights, calibration=samples, skip_padding=skips)


def _has_padding(workload: Workload) -> bool:
    return any(case.name == "ragged" for case in workload.cases)


def _ours_in_float(workload: Workload, folder: Path) -> Build | None:
    import onepass.torch

    fuse = _changed(lambda model, _: onepass.torch.fuse(model, skip_padding=True))
    return fuse(workload, folder) if _has_padding(workload) else None


def _in_onnxruntime(file: Path) -> Build:
    import onnxruntime

    import onepass.onnx

    onnxruntime.disable_telemetry_events()

    def build(threads: int) -> Runner:
        options = onepass.onnx.session_options()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options)
        names = [value.name for value in session.get_inputs()]
        first = [session.get_outputs()[0].name]
        return Runner(
            file.stat().st_size, lambda inputs: session.run(first, {n: inputs[n] for n in names})[0]
        )

    return build


def _onnxruntime_int8(workload: Workload, folder: Path) -> Build:
    from onnxruntime.quantization import quantize_dynamic

    file = folder / "model.onnx"
    # By default it quantizes the embedding tables too, which adds error and no speed.
    options = {"op_types_to_quantize": ["MatMul"], "reduce_range": peer_weight_bits() < 8}
    quantize_dynamic(workload.model.resolve(), file, per_channel=True, **options)
    return _in_onnxruntime(file)


def _ours_in_onnx(*, calibrates: bool) -> Contender:
    def contender(workload: Workload, folder: Path) -> Build:
        import onnx

        import onepass.onnx

        samples = workload.calibration if calibrates else None
        model, _ = onepass.onnx.quantize(workload.model, calibration=samples, skip_padding=True)
        onnx.save(model, folder / "model.onnx")
        return _in_onnxruntime(folder / "model.onnx")

    return contender


def _ours_in_onnx_float(workload: Workload, folder: Path) -> Build:
    import onnx

    import onepass.onnx

    onnx.save(onepass.onnx.fuse(workload.model, skip_padding=True)[0], folder / "model.onnx")
    return _in_onnxruntime(folder / "model.onnx")


OURS, CALIBRATED, IN_FLOAT = "onepass", "onepass, calibrated", "onepass, float"
MEMORY = "reading the bytes"
"""Stands among the times for a loop that only reads what our tokens read."""
ALL_OURS = OURS, CALIBRATED, IN_FLOAT
PYTORCH: dict[str, Contender] = {
    "PyTorch": _eager,
    "torch.compile": _compiled,
    "torch.ao": _changed(_torch_ao),
    "torchao": _changed(_torchao),
    IN_FLOAT: _ours_in_float,
    OURS: _changed(_ours),
    CALIBRATED: _changed(partial(_ours, calibrates=True)),
}
ONNX: dict[str, Contender] = {
    "ONNX Runtime": lambda workload, _: _in_onnxruntime(workload.model),
    "ONNX Runtime int8": _onnxruntime_int8,
    IN_FLOAT: _ours_in_onnx_float,
    OURS: _ours_in_onnx(calibrates=False),
    CALIBRATED: _ours_in_onnx(calibrates=True),
}
"""The first of each is the float model, against which errors are measured."""
