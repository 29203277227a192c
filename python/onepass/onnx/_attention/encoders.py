"""The passes that make nodes of a model's attentions, and run its encoders on packed rows."""

import contextlib
from collections.abc import Iterator

from onepass._report import Entry, Report
from onepass.onnx._attention import contrib, packing, rewrite
from onepass.onnx._model import shapes
from onepass.onnx._model.commit import commit
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.storage import Stored
from onepass.onnx._model.view import DOMAIN, View

_PACKED = "on the real tokens alone"


@contextlib.contextmanager
def _edited(stored: Stored) -> Iterator[tuple[Editor, Constants]]:
    editor = Editor(View(stored))
    yield editor, shapes.infer(editor.view, presumes=True)
    commit(editor)


def rewrite_encoders(stored: Stored, skip_padding: bool | None, *, quantizes: bool) -> Report:
    """Unless the model is then quantized, only attentions with a padding mask are taken."""
    report, names = Report(), dict[str, str]()
    nodes = stored.proto.graph.node
    if any(node.op_type in contrib.JOINED and node.domain != DOMAIN for node in nodes):
        with _edited(stored) as (editor, constants):
            names |= contrib.take_apart(editor, constants, report)
    if any(node.op_type in ("Softmax", "Attention") and node.domain != DOMAIN for node in nodes):
        with _edited(stored) as (editor, constants):
            names |= rewrite.rewrite(editor, constants, report, plain=quantizes)
    packed = set[str]()
    may_skip = skip_padding is None or skip_padding
    if may_skip and any(node.op_type == "Attention" for node in nodes):
        with _edited(stored) as (editor, constants):
            zeros, is_exact = bool(skip_padding), not (quantizes or skip_padding)
            packed = packing.skip_padding(
                editor, constants, report, gives_zeros=zeros, is_exact=is_exact
            )
    names |= {name: name for name in sorted(packed - names.keys())}
    for new, old in names.items():
        report.fused.append(Entry(old, "Attention", _PACKED if new in packed else ""))
    if skip_padding and not (packed or report.notes):
        report.notes.append("skip_padding found no encoder with a padding mask to pack.")
    return report
