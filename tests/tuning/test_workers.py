"""Worker processes: none outlives its parent, and no finished result is lost."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path

import pytest

import rocke
from rocke import tuning

EMULATOR = "emu:gfx942"
PATIENCE_SECONDS = 120


def eventually(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds()


def running_in(session):
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session, *_ = status.read_bytes().rpartition(b")")[2].split()
            found += [int(status.parent.name)] * (int(its_session) == session and state != b"Z")
    return found


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL", "SIGHUP", "SIGINT"])
def test_no_worker_outlives_the_command(store, tmp_path, name):
    """The first problem is soon stored, and the others take far longer than the test."""
    number = signal.Signals[name]
    table = tmp_path / "shapes.csv"
    table.write_text("m,n,k\n16,16,16\n" + "".join(f"{m},8192,2048\n" for m in (8192, 8448, 8704)))
    start = "import signal as s, rocke.cli as c; s.signal(1, s.SIG_DFL);"
    start += "s.signal(2, s.default_int_handler); raise SystemExit(c.main())"
    flags = f"tune gemm --workers 2 --candidates 1 --device {EMULATOR} --csv".split()
    words = [sys.executable, "-c", start, *flags, table]
    with subprocess.Popen(words, stderr=subprocess.PIPE, start_new_session=True) as command:
        try:
            assert eventually(lambda: store.read().problems)
            assert len(running_in(command.pid)) >= 3
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if name == "SIGINT" else os.kill)(command.pid, number)
            status = command.wait(PATIENCE_SECONDS)
            assert eventually(lambda: not running_in(command.pid))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
        ending = (130, b"rocke: interrupted\n") if name == "SIGINT" else (-number, b"")
        assert (status, command.stderr.read()) == ending
    assert len(store.read().problems) == 1


def test_a_worker_that_dies_costs_only_its_own_task():
    from rocke._workers import Workers

    with Workers(1) as pool:
        tasks = [(signal.raise_signal, signal.SIGKILL), (int, "x"), (int, "7")]
        killed, failed, fine = (pool.submit(*task) for task in tasks)
        with pytest.raises(ChildProcessError, match="its worker process ended: Killed"):
            killed.result()
        with pytest.raises(ValueError, match="invalid literal"):
            failed.result()
        assert fine.result() == 7


def test_an_interruption_stores_the_results_that_were_waiting(store, monkeypatch):
    class Finished(Executor):
        def submit(self, task, /, *args):
            future = Future()
            future.set_result(task(*args))
            return future

    def interrupted(self, record):
        monkeypatch.setattr(tuning.Store, "append", append)
        raise KeyboardInterrupt

    append = tuning.Store.append
    monkeypatch.setattr(tuning.Store, "append", interrupted)
    problems = [tuning.problem("elementwise", m=m, n=64) for m in (2, 3, 4)]
    with pytest.raises(KeyboardInterrupt):
        rocke.tune(problems, device=EMULATOR, candidates=1, executor=Finished())
    assert len(store.read().problems) == 3
