"""Worker processes that end with their parent, however it ends."""

import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

# A new interpreter, since a GPU's driver does not survive a fork.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve(sys.argv[1])"


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            words = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
            self.process = subprocess.Popen(words, pass_fds=[theirs.fileno()])


class Workers(ThreadPoolExecutor):
    """An executor whose threads each drive a process. Leaving its `with` block ends them at once.

    A worker that dies fails its own task, and is replaced.
    """

    def __init__(self, count: int) -> None:
        # Workers inherit the mask, so Ctrl-C reaches only the parent, which then ends them.
        leave_ctrl_c = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGINT])
        super().__init__(count, initializer=leave_ctrl_c)
        self._by_thread: dict[int, _Worker] = {}
        self._starting = threading.Lock()
        self._ended = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, partial(function, *args, **kwargs))

    def __exit__(self, *_: object) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._ended = True
        for worker in self._by_thread.values():
            worker.process.kill()
        self.shutdown()
        for worker in self._by_thread.values():
            worker.process.wait()
            worker.connection.close()

    def _run(self, task: Callable[[], Any]) -> Any:
        with self._starting:
            if self._ended:
                raise ChildProcessError("the workers were stopped.")
            worker = self._by_thread.get(threading.get_ident())
            if worker is None or worker.process.poll() is not None:
                worker = self._by_thread[threading.get_ident()] = _Worker()
        try:
            worker.connection.send(task)
            result, error = worker.connection.recv()
        except (EOFError, OSError):
            status = worker.process.wait()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise ChildProcessError(f"its worker process ended: {how}.") from None
        if error is not None:
            raise error
        return result


def serve(descriptor: str) -> None:
    """A worker's life."""
    parent = Connection(int(descriptor))
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        while True:
            task = parent.recv()
            try:
                reply: tuple[Any, Exception | None] = task(), None
            except Exception as error:
                reply = None, error
            parent.send(reply)
    except (EOFError, ConnectionError):
        os._exit(0)


def _end_with(parent: Connection) -> None:
    """The system closes the other end when the parent goes, even by SIGKILL."""
    hang_up = select.poll()
    hang_up.register(parent, select.POLLHUP)
    hang_up.poll()
    os._exit(0)
