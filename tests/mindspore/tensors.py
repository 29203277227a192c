import mindspore
import ml_dtypes
import numpy as np

FLOAT_TYPES = ["float32", "float16", "bfloat16"]


def normal(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return mindspore.Tensor(values).astype(getattr(mindspore, dtype))


def array(tensor):
    """The tensor in NumPy, with the type that onepass uses there."""
    if tensor is None:
        return None
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        if tensor.dtype == getattr(mindspore.dtype, name):
            return np.frombuffer(tensor.get_bytes(), getattr(ml_dtypes, name)).reshape(tensor.shape)
    return tensor.asnumpy()


def assert_same_results(tensors, arrays):
    for tensor, expected in zip(tensors, arrays, strict=True):
        if expected is None:
            assert tensor is None or tensor.shape == (0,)
        else:
            actual = array(tensor)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert actual.tobytes() == expected.tobytes()
