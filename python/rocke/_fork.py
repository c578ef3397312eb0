"""Keeps os.fork out of the middle of our Python, as src/support/fork.h does for the engine."""

# This module and logging, which it imports, take a lock of their own before a fork. The hooks that
# were registered last run first, and ours must: it waits for threads that may want those locks.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_inside: list[int] = []  # a thread's id for each delay_fork that it is in


@contextmanager
def delay_fork() -> Iterator[None]:
    """Another thread's fork waits for the block to end. Threads do not wait for each other."""
    with _changed:
        _inside.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _inside.remove(threading.get_ident())
            _changed.notify_all()


def _before() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_inside) <= {threading.get_ident()})


def _after_in_child() -> None:
    _inside[:] = [each for each in _inside if each == threading.get_ident()]
    _changed.release()


os.register_at_fork(
    before=_before, after_in_parent=_changed.release, after_in_child=_after_in_child
)
