"""The passes that make nodes of a model's attentions, and run its encoders on packed rows."""

from collections.abc import Callable
from typing import TypeVar

from onepass._report import Entry, Report
from onepass.onnx._attention import contrib, packing, rewrite
from onepass.onnx._model import shapes
from onepass.onnx._model.commit import commit
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.storage import Stored
from onepass.onnx._model.view import DOMAIN, View

_PACKED = "on the real tokens alone"
_T = TypeVar("_T")


def _changed(stored: Stored, change: Callable[[Editor, Constants], _T]) -> _T:
    editor = Editor(View(stored))
    result = change(editor, shapes.infer(editor.view, presumes=True))
    commit(editor)
    return result


def rewrite_encoders(stored: Stored, skip_padding: bool | None, *, plain: bool) -> Report:
    """`plain` says whether to take the attentions without a padding mask too."""
    report, names = Report(), dict[str, str]()
    nodes = stored.proto.graph.node
    if any(node.op_type in contrib.JOINED and node.domain != DOMAIN for node in nodes):
        names |= _changed(stored, lambda *parts: contrib.take_apart(*parts, report))
    if any(node.op_type in ("Softmax", "Attention") and node.domain != DOMAIN for node in nodes):
        names |= _changed(stored, lambda *parts: rewrite.rewrite(*parts, report, plain=plain))
    packed = set[str]()
    may_skip = skip_padding is None or skip_padding
    if may_skip and any(node.op_type == "Attention" for node in nodes):
        packed = _changed(
            stored,
            lambda *parts: packing.skip_padding(*parts, report, gives_zeros=bool(skip_padding)),
        )
    names |= {name: name for name in sorted(packed - names.keys())}
    for new, old in names.items():
        report.fused.append(Entry(old, "Attention", _PACKED if new in packed else ""))
    if skip_padding and not (packed or report.notes):
        report.notes.append("skip_padding found no encoder with a padding mask to pack.")
    return report
