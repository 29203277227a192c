"""NumPy arrays and other DLPack producers, as inputs and as `out=`."""

import sys

import ml_dtypes
import numpy as np
import pytest

import onepass
from helpers import assert_same_bits, normal


class Producer:
    """An array of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self):
        return self.array.__dlpack__()


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_any_dlpack_producer(producer):
    x, gamma = normal((6, 40))[::2, ::-1], normal(40, "float16")
    references = sys.getrefcount(x)
    assert_same_bits(onepass.rms_norm(producer(x), producer(gamma)), onepass.rms_norm(x, gamma))
    assert sys.getrefcount(x) == references
    out = producer(np.empty((3, 40), np.float32))
    assert onepass.rms_norm(x, out=out) is out
    assert_same_bits(out.array, onepass.rms_norm(x))


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy cannot export a read-only array"
)
def test_a_read_only_producer_is_an_input_only():
    x = np.broadcast_to(normal(8), (2, 8))
    assert_same_bits(onepass.rms_norm(Producer(x)), onepass.rms_norm(x.copy()))
    with pytest.raises(ValueError, match="output y must be writable"):
        onepass.rms_norm(x.copy(), out=Producer(x))


def test_fields_of_packed_records():
    records = np.zeros((3, 20), [("tag", "u1"), ("value", "f4")])
    records["value"] = normal((3, 20))
    assert_same_bits(
        onepass.layer_norm(records["value"]), onepass.layer_norm(records["value"].copy())
    )
    with pytest.raises(ValueError, match="output y must have strides of whole elements"):
        onepass.layer_norm(normal((3, 20)), out=records["value"])


def test_in_place(dtype):
    x1, x2 = normal((50, 300), dtype), normal((50, 300), dtype, 1)
    y, x = onepass.add_layer_norm(x1, x2)
    results = onepass.add_layer_norm(x1, x2, out=(x2, x1))
    assert results[0] is x2
    assert results[1] is x1
    assert_same_bits(x2, y)
    assert_same_bits(x1, x)


def test_an_output_may_interleave_with_an_input():
    buffer = normal((4, 16))
    expected = onepass.rms_norm(buffer[:, :8])
    onepass.rms_norm(buffer[:, :8], out=buffer[:, 8:])
    assert_same_bits(buffer[:, 8:], expected)


def test_outputs_that_are_not_given_are_allocated():
    x, gamma = normal((4, 8)), normal(8)
    expected = onepass.add_rms_norm_dynamic_quant(x, x, gamma)
    result = onepass.add_rms_norm_dynamic_quant(
        x, x, gamma, output_mask=[], out=(*[None] * 4, x, None, None)
    )
    assert result.x is x
    assert (result.y2, result.scale2) == (None, None)
    assert_same_bits(result.y1, expected.y1)
    assert_same_bits(x, expected.x)


@pytest.mark.parametrize("spelling", ["bfloat16", ml_dtypes.bfloat16, np.dtype("bfloat16")])
def test_spellings_of_a_type(spelling):
    assert onepass.rms_norm(normal(4), dtype=spelling).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("rows", [1, 1000])
def test_results_are_ordinary_arrays(rows):
    y = onepass.rms_norm(normal((64, rows)).T)
    assert type(y) is np.ndarray
    assert y.flags.c_contiguous
    assert y.flags.writeable


def test_a_masked_array_is_refused():
    x = normal((2, 8))
    masked = np.ma.masked_less(x, 0)
    for arguments, options in (([masked], {}), ([x, masked[0]], {}), ([x], {"out": masked})):
        with pytest.raises(TypeError, match="must not be a masked array"):
            onepass.rms_norm(*arguments, **options)


def test_the_memory_of_large_results_is_reused_bounded_and_released():
    x = np.broadcast_to(np.ones(1024, np.float32), (2048, 1024))
    onepass.release_memory()
    first = onepass.rms_norm(x)
    address, other = first.ctypes.data, onepass.rms_norm(-x)
    del first
    assert onepass.rms_norm(x).ctypes.data == address
    assert (other < 0).all()
    many = [onepass.rms_norm(x) for _ in range(9)]
    del many
    assert 4 * other.nbytes <= onepass.release_memory() < 5 * other.nbytes
    assert onepass.release_memory() == 0
