import gc
import sys

import pytest
from hypothesis import HealthCheck, settings

import onepass
from onepass import _core

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Walking the frameworks' objects at each collection would take 7% of the run."""
    gc.freeze()


@pytest.fixture(params=_core.supported_instruction_sets())
def target(request):
    """Runs the test on each CPU target of this machine."""
    before = _core.active_instruction_set()
    _core.cap_instruction_set(request.param)
    yield request.param
    _core.cap_instruction_set(before)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    onepass.set_num_threads(None)


@pytest.fixture(autouse=True)
def _seeded_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with sys.modules["torch"].no_grad():
        yield
