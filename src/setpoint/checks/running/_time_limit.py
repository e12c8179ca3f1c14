"""Stopping a call that does not end, such as a loop that waits for NaN to converge."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator


class Stopped(BaseException):
    """Raised inside a call that is out of time. The loss's own `except` lets it through."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Unlike a signal, this works in any thread and on Windows. It waits for a kernel to end."""
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Stopped)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
