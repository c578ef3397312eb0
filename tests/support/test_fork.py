"""A process that forks while its other threads use rocke. Each case has a process of its own."""

import os
import sys
import textwrap

import pytest

import rocke
from helpers.serving import CHECKOUT, run, stand_in_hip

PRELUDE = """
import faulthandler, os, signal, sys, threading, time, traceback
import numpy as np
import rocke

faulthandler.dump_traceback_later(400, exit=True)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, "the child failed or hung"

def while_threads_repeat(works, child, forks):
    done, failures = threading.Event(), []
    threading.excepthook = failures.append
    def repeat(work):
        while not done.is_set():
            work()
    threads = [threading.Thread(target=repeat, args=(work,), daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for _ in range(forks):
        time.sleep(0.003)
        in_child(child)
    done.set()
    for thread in threads:
        thread.join()
    assert not failures, failures

def compiles(**how):
    b = rocke.IRBuilder("k")
    b.global_store(b.param("out", rocke.PtrType(rocke.I32, "global")), 0, b.thread_id_x())
    b.ret()
    assert rocke.compile_kernel(b.kernel, arch="gfx942", cache=False, **how).hsaco

def adds(device="emu:gfx942"):
    x = np.ones(300, np.float32)
    assert (rocke.ops.add(x, x, device=device) == 2).all()
"""


def passes(program, *arguments, **variables):
    script = PRELUDE + textwrap.dedent(program)
    done = run(sys.executable, "-Wignore", "-c", script, *arguments, **variables)
    assert done.stderr == ""


def test_a_child_compiles_while_another_thread_does():
    passes("compiles(); while_threads_repeat([compiles], compiles, 12)")


def test_a_child_compiles_with_comgr_while_another_thread_does():
    if not (library := os.environ.get("ROCKE_TEST_COMGR")):
        pytest.skip("needs ROCKE_TEST_COMGR")
    program = """
        by_comgr = lambda: compiles(compiler="comgr")
        while_threads_repeat([by_comgr], by_comgr, 3)
    """
    passes(program, ROCKE_COMGR_LIBRARY=library)


def test_a_child_finishes_what_other_threads_had_begun_for_the_first_time(tmp_path):
    """They are importing modules, making tables and compiling the very kernels that it needs."""
    program = """
        def tunes():
            problem = rocke.tuning.problem("elementwise", m=1, n=64)
            where = {"device": "emu:gfx942", "store": sys.argv[1]}
            assert rocke.tune(problem, candidates=1, again=True, **where)[0].error is None
        def plans():
            assert rocke.dispatch.dispatch("gemm a=f16[64,64] b=f16[64,64]", "sm_90a").config
        works = [adds, tunes, plans, lambda: compiles(codegen="direct")]
        while_threads_repeat(works, lambda: [work() for work in works], 3)
    """
    passes(program, tmp_path / "store.jsonl", ROCKE_CACHE_MB=0)


def test_a_fork_meets_threads_that_are_dropping_devices():
    program = """
        drops = lambda: adds(rocke.open_emulator("gfx942", seed=1))
        drops()
        while_threads_repeat([drops, drops], drops, 30)
    """
    passes(program)


def test_a_fork_does_not_wait_for_a_launch_that_waits_for_it():
    program = """
        b = rocke.IRBuilder("poll")
        flag = b.param("flag", rocke.PtrType(rocke.I32, "global"))
        with b.scf_for(0, 2**31 - 1, 1):
            b.global_atomic_add(flag, 0, b.const_i32(1))
        b.ret()
        hsaco = rocke.compile_kernel(b.kernel, arch="gfx942").hsaco
        module = rocke.device("emu:gfx942").load(hsaco)
        rounds = np.zeros(1, np.int32)
        launch = lambda: module["poll"].launch(2, 1, [rounds])
        threading.Thread(target=launch, daemon=True).start()
        while rounds[0] == 0:
            time.sleep(0.01)
        in_child(adds)
        os._exit(0)
    """
    passes(program)


def test_a_function_that_is_being_timed_may_fork():
    passes("rocke.device('emu:gfx942').time(lambda: in_child(adds)); adds()")


def test_a_child_does_not_inherit_the_lock_of_a_tuning_store(tmp_path):
    program = """
        store, held, forked = rocke.tuning.Store(sys.argv[1]), threading.Event(), os.pipe()
        def hold():
            with store._locked():
                held.set()
                os.read(forked[0], 1)
        threading.Thread(target=hold).start()
        held.wait()
        in_child(lambda: (os.write(forked[1], b"."), store.check_writable()))
    """
    passes(program, tmp_path / "store.jsonl")


def test_a_child_and_its_parent_read_one_bundle_at_once(tmp_path):
    recipe = rocke.recipes.Recipe.of_spec("gemm", "tile=64x64x32", "gfx942")
    rocke.recipes.Bundle.create(tmp_path / "b", {f"key{i}": recipe for i in range(8)})
    program = """
        bundle = rocke.recipes.Bundle(sys.argv[1])
        def reads():
            for _ in range(4000):
                assert "key5" in bundle
        while_threads_repeat([reads], reads, 3)
    """
    passes(program, tmp_path / "b")


GPU_AFTER_A_FORK = """
    gpu = rocke.device(sys.argv[1])
    held = [gpu.upload(np.ones(8, np.float32))]
    adds(gpu)
    def child():
        uses = [lambda: adds(gpu), lambda: rocke.ops.silu(held[0], out=held[0]), gpu.synchronize]
        for use in [*uses, lambda: rocke.device(gpu.name.upper())]:
            try:
                use()
            except rocke.DeviceError as error:
                assert "was forked" in str(error) and "spawn" in str(error), error
            else:
                raise AssertionError("the GPU was used")
        held.clear()
    in_child(child)
    adds(gpu)
"""


def test_a_child_is_told_that_its_parents_gpu_is_not_for_it(device):
    if rocke.device(device).emulated:
        pytest.skip("needs a GPU")
    passes(GPU_AFTER_A_FORK, device)


def test_a_child_is_told_so_on_hip_and_may_open_one_that_its_parent_did_not():
    program = "in_child(lambda: adds('hip:0'))\n" + textwrap.dedent(GPU_AFTER_A_FORK)
    passes(program, "hip:0", ROCKE_HIP_LIBRARY=stand_in_hip())


def test_no_binding_hands_over_the_gil_without_telling_a_fork():
    sources = list((CHECKOUT / "src/python").glob("*.cpp"))
    if not sources:
        pytest.skip("needs a checkout")
    lines = (line for source in sources for line in source.read_text().splitlines())
    assert [line for line in lines if "gil_scoped_" in line] == [], "use python/bindings.h"
