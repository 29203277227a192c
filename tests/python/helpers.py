import os
import subprocess
import sys
import textwrap

import numpy as np
from hypothesis import strategies as st

FLOAT_TYPES = st.sampled_from(["float32", "float16", "bfloat16"])
SEEDS = st.integers(0, 2**32 - 1)


def normal(shape, dtype="float32", seed=0, mean=0.0):
    return (np.random.default_rng(seed).standard_normal(shape) + mean).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def assert_close(actual, expected, tolerance=2e-6):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=tolerance)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def run_python(code, check=True, **environment):
    """Runs code in a new interpreter, with NumPy and onepass imported."""
    source = "import numpy as np, onepass\n" + textwrap.dedent(code)
    result = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0 or not check, result.stderr
    return result
