import mindspore
import pytest


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    """MindSpore writes a report into the working directory when a graph does not compile."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["pynative", "jit", "graph"])
def in_mode(request):
    """Turns a function of tensors into one that runs in each of MindSpore's modes."""

    class Network(mindspore.nn.Cell):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def construct(self, *tensors):
            return self.function(*tensors)

    if request.param == "graph":
        mindspore.set_context(mode=mindspore.GRAPH_MODE)
    yield {"pynative": lambda function: function, "jit": mindspore.jit, "graph": Network}[
        request.param
    ]
    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
