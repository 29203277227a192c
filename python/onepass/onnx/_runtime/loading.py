"""Proves that ONNX Runtime loads a draft, before that replaces anything."""

from pathlib import Path

from onepass.onnx._model import storage
from onepass.onnx._runtime.sessions import RuntimeRefusal, open_session, quiet_options


def _refusal(path: Path) -> str:
    options = quiet_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        open_session(path, options, folds=False)
    except RuntimeRefusal as error:
        return str(error).replace(f"Load model from {path} failed:", "")
    return ""


def prove_loadable(draft: Path, original: Path, *, is_replacing: bool) -> list[str]:
    """Raises ValueError unless ONNX Runtime loads the draft. Returns notes for the report.

    Nothing can be proved of a model with another library's nodes, so that only gets a new file.
    """
    if not (cause := _refusal(draft)):
        return []
    if not (before := _refusal(original)):
        raise ValueError(f"nothing was written, as ONNX Runtime cannot load the result: {cause}")
    stored = storage.load(original)
    known = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "ai.onepass"}
    known |= {function.domain for function in stored.proto.functions}
    foreign = sorted({node.domain for node in stored.nodes()} - known)
    if not (foreign and "is not a registered function/op" in cause):
        raise ValueError(f"nothing was written, as ONNX Runtime cannot load {original}: {before}")
    doubt = f"the model needs a library for {', '.join(foreign)}, so it could not be loaded"
    if is_replacing:
        raise ValueError(f"{doubt} to prove it: write it to a file that does not exist yet")
    return [f"Unproved: {doubt}."]
