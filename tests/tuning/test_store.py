"""Stored results override the estimator, and damage to the file costs only its own line."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rocke
from rocke import _native, tuning
from rocke.dispatch import dispatch

CALL = "gemm a=f16[200,96] b=f16[96,136] out=f16[200,136]"


def configs():
    return [c.config for c in dispatch(CALL, "gfx942").candidates if not c.obstacle]


def record(results, **changes):
    place = {"arch": "gfx942", "compute_units": 304, "device": "a card", "evidence": "measured"}
    return place | {"call": CALL, "results": results} | changes


def test_the_fastest_result_is_chosen_for_calls_like_it(store):
    first, second, *_, last = configs()
    store.append(record([[second, 3e-6], [last, 2e-6], [first, "it was wrong"]]))
    plan = dispatch(CALL, "gfx942")
    assert plan.explanation.splitlines() == [
        "the fastest in tuning, measured on a card",
        f"  1.00x  {last}",
        f"  1.50x  {second}",
        *plan.explanation.splitlines()[3:],
    ]
    assert {c.config: c.obstacle for c in plan.candidates}[first] == "in tuning, it was wrong"
    assert dispatch("gemm a=f16[1,200,96] b=f16[1,96,136] alpha=2 tf32=no", "gfx942").config == last
    for other, arch in [(CALL, "gfx950"), (CALL.replace("200", "208"), "gfx942")]:
        assert "tuning" not in dispatch(other, arch).explanation


def test_a_call_that_has_run_is_planned_again(store):
    a, b = np.ones((200, 96), np.float16), np.ones((96, 136), np.float16)
    run = lambda: rocke.ops.gemm(a, b, device="emu:gfx942")  # noqa: E731
    (before,) = rocke.profile(run, partial=True)
    store.append(record([["tile=96x96x32 waves=1x1 atom=16x16x16 schedule=single stages=1", 1e-6]]))
    (after,) = rocke.profile(run, partial=True)
    assert "96x96x32" in after.kernel != before.kernel
    assert (run() == 96).all()


def test_measured_outranks_modelled_and_later_outranks_earlier(store):
    _, one, two, three = configs()[:4]
    for config, evidence, chosen in [
        (one, "modelled", one),
        (two, "measured", two),
        (three, "modelled", two),
        (three, "measured", three),
    ]:
        store.append(record([[config, 1e-6]], evidence=evidence))
        assert dispatch(CALL, "gfx942").config == chosen


def test_a_configuration_that_no_longer_builds_is_passed_over(store):
    last = configs()[-1]
    store.append(record([["tile=512x512x512", 1e-7], ["gone=yes", 2e-7], [last, 1e-6]]))
    assert dispatch(CALL, "gfx942").config == last


def test_a_users_kernel_with_an_ops_name_is_left_alone(store):
    @rocke.lang.kernel
    def gemm(a, b, out):
        out[0, 0] = a[0, 0] + b[0, 0]

    store.append(record([[configs()[-1], 1e-6]]))
    arrays = [np.ones(shape, np.float16) for shape in [(200, 96), (96, 136), (200, 136)]]
    assert "tuning" not in rocke.ops.explain(gemm, *arrays, arch="gfx942").explanation


DAMAGE = {
    '{"rocke_tuning":1,"arch":"gfx9': "cut short or damaged",
    '{"rocke_tuning":2,"new":1}': "format 2, and this rocke reads format 1",
    '{"rocke_tuning":1,"x":' + "[" * 100000: "nested more than 8",
    "\0\xff not JSON": "not a tuning record",
    json.dumps({"rocke_tuning": 1} | record([["x", -1]])): "not positive",
    json.dumps({"rocke_tuning": 1} | record([["x"]])): "damaged",
    json.dumps({"rocke_tuning": 1} | record([], call="novel x=f16[1]")): "novel",
    json.dumps({"rocke_tuning": 1} | record([], compute_units=-1)): "must be an integer from 0",
    json.dumps({"rocke_tuning": 1} | record([], compute_units=1e108)): "and is 1e+108",
}


@pytest.mark.parametrize(("line", "note"), DAMAGE.items(), ids=range(len(DAMAGE)))
def test_a_damaged_line_is_named_and_kept_and_costs_no_other(store, line, note):
    last = configs()[-1]
    store.append(record([["x", 1e-6]], compute_units=1))
    with store.path.open("ab") as file:
        file.write(line.encode("latin-1"))
    before = store.path.read_bytes()
    store.append(record([[last, 1e-6]]))
    assert store.path.read_bytes().startswith(before)
    assert len(store.read().problems) == 2
    plan = dispatch(CALL, "gfx942")
    assert plan.config == last
    assert "line 2 is not used" in plan.explanation
    assert note in plan.explanation


def test_an_editors_byte_order_mark_and_line_ends_do_no_harm(store):
    store.append(record([[configs()[-1], 1e-6]]))
    store.path.write_bytes(b"\xef\xbb\xbf" + store.path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    store.append(record([["x", 1e-6]], compute_units=1))
    assert (len(store.read().problems), store.read().notes) == (2, [])


def test_another_kind_of_file_is_not_written_to(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k\n")
    with pytest.raises(ValueError, match="is not a tuning store"):
        tuning.Store(path).append(record([]))
    assert path.read_text() == "m,n,k\n"


def test_ops_run_when_the_store_cannot_be_read(store):
    store.path.mkdir(parents=True)
    assert "cannot read the tuning store" in dispatch(CALL, "gfx942").explanation
    with pytest.raises(OSError, match="cannot write the tuning store"):
        store.check_writable()


def test_many_writers_lose_nothing(tmp_path):
    def write(units):
        tuning.Store(tmp_path / "s").append(record([["x" * 20000, 1e-6]], compute_units=units))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(1, 41)))
    assert len(tuning.Store(tmp_path / "s").read().problems) == 40


def test_a_store_of_format_1_opens_whole():
    kept = tuning.Store(Path(__file__).parent / "data" / "format_1.jsonl").read()
    assert kept.notes == []
    assert [(p.arch, p.measured, len(p.timings)) for p in kept.problems] == [
        ("gfx942", False, 2),
        ("sm_90a", True, 2),
    ]
    units = rocke.device("emu:gfx942").compute_units
    by_cost = _native.TuningStore("").untuned_choice(CALL, "gfx942", units)
    assert "tile=256x256" in kept.untuned_choice(CALL, "gfx942", units) != by_cost


@pytest.mark.parametrize(("old", "new"), [("\n", "\r"), ("\n", "\r\n"), (":304,", ":304.0,")])
def test_a_store_that_another_program_saved_reads_the_same(old, new):
    text = (Path(__file__).parent / "data/format_1.jsonl").read_text()
    read = _native.TuningStore(text.replace(old, new))
    assert (len(read.problems), read.notes) == (2, [])


def test_a_note_names_the_field_that_a_record_lacks():
    (note,) = _native.TuningStore('{"rocke_tuning":1}').notes
    assert "'call' not found" in note


def test_an_explanation_gives_the_estimate_and_its_bound():
    plan = dispatch("cast x=f32[65536,4096] out_dtype=f16", "gfx942")
    best = plan.candidates[0]
    assert best.bound == "memory"
    shown = f"{best.config} (estimated {best.cost * 1e6:.1f} us, bound by memory)"
    assert plan.explanation.splitlines()[1].endswith(shown)
    chosen = _native.plan_text(plan.call, "gfx942", best.config).explanation
    assert chosen == "the caller's configuration" + shown.removeprefix(best.config)


def test_the_explanation_of_a_tuned_call_ends_with_its_estimate(store):
    store.append(record([[configs()[1], 1e-6]]))
    tuned = dispatch(CALL, "gfx942").explanation
    assert tuned.startswith("the fastest in tuning")
    assert tuned.splitlines()[-1].startswith("  the first is estimated ")
