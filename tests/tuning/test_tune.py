"""The tuner, from a problem to a stored choice."""

import json
import os
import signal
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np
import pytest

import rocke
from helpers.arrays import normal, scattered
from rocke import _native, tuning
from rocke._arrays import as_tensor, numpy_dtype
from rocke.cli import main
from rocke.tuning import _compare, _trial
from rocke.tuning._problems import Saved
from rocke.tuning._ranker import fit

EMULATOR = "emu:gfx942"
SMALL = [tuning.problem("gemm", m=m, n=64, k=128) for m in (16, 32, 48, 64)]
tune = partial(rocke.tune, device=EMULATOR, candidates=2)


def test_the_callers_tensors_are_untouched_and_its_calls_use_the_result(store, device):
    random = np.random.default_rng(0)
    shapes = [(40, 136), (136, 72), (40, 72)]
    a, b, out = (scattered(random, normal(random, shape, np.float16), False) for shape in shapes)
    before = [each.copy() for each in (a, b, out)]
    work = partial(rocke.ops.gemm, a, b, out=out, beta=0.5, device=device)
    (outcome,) = rocke.tune(work, candidates=2)
    for array, copy in zip((a, b, out), before):
        np.testing.assert_array_equal(array, copy)
    assert outcome.error is None
    assert [timing.failure for timing in outcome.result.timings] == ["", ""]
    assert outcome.result.measured == (not rocke.device(device).emulated)
    plan = rocke.ops.explain(work)
    assert plan.config == outcome.result.timings[0].config
    assert plan.explanation.startswith("the fastest in tuning")


@pytest.mark.parametrize(
    ("op", "flags"),
    [
        ("attention", {"seqlen": 64, "heads": 1, "causal": True}),
        ("append_kv", {"seqlen": 8}),
        ("conv2d", {"size": 6, "channels": 16}),
        ("smooth_quant", {"m": 4, "n": 256, "out_dtype": "fp8e4m3"}),
    ],
)
def test_every_family_can_be_tuned(store, op, flags):
    (outcome,) = tune(tuning.problem(op, **flags))
    assert outcome.error is None
    assert all(timing.seconds > 0 for timing in outcome.result.timings)


@pytest.mark.parametrize(("spoiled", "message"), [(0, "against float64"), (1, "out was off by")])
def test_a_wrong_candidate_is_never_chosen(store, monkeypatch, spoiled, message):
    wrong = _native.candidate_features(SMALL[0].plan("gfx942").call, "gfx942", 304, 2)[spoiled][0]
    invoke = _trial.invoke

    def faulty(op, arguments, device, config):
        invoke(op, arguments | {"alpha": 1.05 if config == wrong else 1.0}, device, config)

    monkeypatch.setattr(_trial, "invoke", faulty)
    (outcome,) = tune(SMALL[0])
    right, failed = outcome.result.timings
    assert (failed.config, right.failure) == (wrong, "")
    assert message in failed.failure
    assert SMALL[0].plan("gfx942").config == right.config


@pytest.mark.parametrize("dtype", ["bf16", "f32", "i32", "fp8e4m3"])
def test_one_wrong_element_is_seen(device, dtype):
    gpu = rocke.device(device)
    expected = (np.arange(9000) % 7).astype(numpy_dtype(dtype))

    def difference(last):
        result = expected.copy()
        result[-1] = last
        return _compare.difference(gpu, gpu.upload(result), gpu.upload(expected), ["f32"])

    assert difference(expected[-1]) == 0
    assert difference(-4) > 1
    assert dtype == "i32" or difference(np.nan) > 1


def test_a_copy_keeps_strides_and_alignment():
    array = np.arange(200, dtype=np.float16)[3:-5].reshape(8, 24)[::-2, 1::3]
    copy = Saved.of(as_tensor(array, "x"), rocke.device(EMULATOR)).array()
    np.testing.assert_array_equal(copy, array)
    assert (copy.strides, copy.ctypes.data % 16) == (array.strides, array.ctypes.data % 16)
    assert not np.shares_memory(copy, array)


class Interrupting(Executor):
    """Runs each task when its result is asked for, until the user presses Ctrl-C."""

    def __init__(self):
        self.left = 3

    def submit(self, task, /, *args):
        def result():
            self.left -= 1
            if self.left < 0:
                raise KeyboardInterrupt
            return task(*args)

        future = Future()
        future.set_result(None)
        future.result = result
        return future


def test_it_resumes_after_an_interruption(store):
    with pytest.raises(KeyboardInterrupt):
        tune(SMALL, executor=Interrupting())
    assert len(store.read().problems) == 2
    assert sorted(outcome.resumed for outcome in tune(SMALL)) == [False, False, True, True]
    assert not tune(SMALL[0], again=True)[0].resumed
    assert not tune(SMALL[0], configs=["tile=7x7x7"])[0].resumed


def test_a_bad_problem_or_configuration_costs_no_other(store):
    problems = [tuning.problem("attention", heads=3, kv_heads=2), SMALL[0]]
    bad, good, empty = tune([*problems, tuning.problem("gemm", m=0)], configs=["tile=7x7x7"])
    assert "heads" in bad.error
    assert "nothing to tune" in empty.error
    assert good.result.timings[-1].config == "tile=7x7x7"
    assert good.result.timings[-1].failure
    assert len(store.read().problems) == 1


def test_what_is_not_a_problem_is_refused(store):
    with pytest.raises(TypeError, match="is not a problem"):
        tune("shapes.csv")
    with pytest.raises(TypeError, match="ran no op"):
        tune(lambda: None)
    with pytest.raises(ValueError, match="gemm has no size. It has m, n, k"):
        tuning.problem("gemm", size=3)
    with pytest.raises(TypeError, match="M is a whole number, not 4.0"):
        rocke.dispatch.GemmRequest(4.0, 4, 4, "gfx942")


def test_it_survives_the_loss_of_a_dask_worker(store, tmp_path):
    distributed = pytest.importorskip("distributed")
    fuse = tmp_path / "fuse"
    fuse.touch()

    def dying_once(task):
        if fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return task()

    class Doomed(Executor):
        def submit(self, task, /, *args):
            return inner.submit(task, *args) if args else inner.submit(dying_once, task)

    settings = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(host="127.0.0.1", local_directory=tmp_path, **settings)
    with cluster, distributed.Client(cluster) as client:
        inner = client.get_executor()
        outcomes = tune(SMALL[:2], executor=Doomed())
    assert not fuse.exists()
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert len(store.read().problems) == 2


def test_the_command_tunes_a_table(store, tmp_path, capsys):
    (table := tmp_path / "shapes.csv").write_text("m,n\n16,64\n32,64\n")
    words = f"tune gemm -k 128 --candidates 2 --device {EMULATOR} --csv".split()
    assert main([*words, str(table), "--workers", "1", "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["problems"]
    assert (first["evidence"], len(second["results"])) == ("modelled", 2)
    assert main([*words, str(table)]) == 0
    assert capsys.readouterr().out.count("from the store") == 2
    assert main(f"run gemm -m 16 -n 64 -k 128 --device {EMULATOR} --explain".split()) == 0
    assert f"1.00x  {first['results'][0]['config']}" in capsys.readouterr().out


def test_a_ranker_learns_what_the_cost_model_does_not_know(store):
    """The times are made up: wide tiles win above 1000 rows, and narrow ones below."""
    pytest.importorskip("lightgbm")

    def candidates(m):
        call = f"gemm a=f16[{m},2048] b=f16[2048,2048] out=f16[{m},2048]"
        return call, _native.candidate_features(call, "gfx942", 304, 24)

    def seconds(m, seen):
        return 1e-5 * (seen["tile.1"] ** (-0.3 if m > 1000 else 0.3))

    place = {"arch": "gfx942", "compute_units": 304, "device": "made up", "evidence": "modelled"}
    with pytest.raises(ValueError, match="Tune more"):
        tuning.train("gemm", "MI300X")
    for m in range(100, 2100, 80):
        call, ranked = candidates(m)
        results = [[config, seconds(m, seen)] for config, seen in ranked]
        store.append(place | {"call": call, "results": results})
    assert tuning.train("gemm", "MI300X") == 25

    record, model = fit(store.read().problems, "gemm", "gfx942")
    for m in (333, 1777):
        call, ranked = candidates(m)
        plan = rocke.dispatch.dispatch(call, "gfx942")
        assert "ranker that learned from modelled times" in plan.explanation
        assert seconds(m, dict(ranked)[plan.config]) == min(seconds(m, seen) for _, seen in ranked)
        # The engine's scores fall as LightGBM's do.
        order = [dict(ranked)[each.config] for each in plan.candidates[: len(ranked)]]
        scores = model.predict([[seen.get(n, 0) for n in record["features"]] for seen in order])
        scores -= np.log([seen["cost"] for seen in order])
        assert np.diff(scores).max() < 2e-3 < np.ptp(scores)
    for unlike in (candidates(20000)[0], candidates(333)[0].replace("f16", "f32")):
        assert store.read().untuned_choice(unlike, "gfx942", 304) == _native.TuningStore(
            ""
        ).untuned_choice(unlike, "gfx942", 304)


def test_a_narrower_search_keeps_a_faster_stored_result(store):
    each, where = rocke.tuning.problem("gemm", m=64, n=64, k=2048), {"device": "emu:gfx942"}
    (first,) = rocke.tune(each, **where)
    (second,) = rocke.tune(each, candidates=1, configs=["tile=128x128x32"], **where)
    assert not second.resumed
    assert second.result.timings[0].config == first.result.timings[0].config


@pytest.mark.parametrize(
    ("arch", "evidence"), [("sm_90a", "measured"), ("gfx942", "modelled"), ("gfx950", "modelled")]
)
def test_shipped_rankers_say_what_they_learned_from(arch, evidence):
    for fields in ({"dtype": "bf16", "layout": "cr"}, {"dtype": "i8"}, {"dtype": "w4a16"}):
        plan = tuning.problem("gemm", m=776, n=2304, k=1280, **fields).plan(arch)
        assert f"ranker that learned from {evidence} times on {arch}" in plan.explanation
