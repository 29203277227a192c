"""The thread count."""

from onepass import _core


def set_num_threads(n: int | None) -> None:
    """Sets the thread count of later calls, on PyTorch tensors too. None restores the default."""
    _core.set_num_threads(n)


def get_num_threads() -> int:
    """Returns the thread count.

    The default is the least of the CPU affinity, the container's quota and OMP_NUM_THREADS. Until
    `set_num_threads` is called, calls on PyTorch tensors follow `torch.get_num_threads()` instead.
    """
    return _core.get_num_threads()
