"""A user's kernel with configs: chosen, tuned, timed and bundled."""

import json
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import c_abi
import rocke
import rocke.lang as rk
from helpers.serving import pointers, tensors
from rocke import _native
from rocke._invoke import intercept
from rocke.benchmark import bench
from rocke.cli import main
from rocke.ops import explain
from rocke.recipes import Bundle, Recipe, load
from rocke.tuning._kernels import KernelCall

EMULATOR = "emu:gfx942"
SLOW, FAST = "BLOCK=64 WAVES=1", "BLOCK=1024 WAVES=4"


@rk.kernel(configs=[{"BLOCK": 64}, {"BLOCK": 1024, "WAVES": 4}])
def accumulate(x, out, BLOCK: rk.Const[int], WAVES: rk.Const[int] = 1, scale: float = 1.0):
    """One workgroup, so that a larger block is surely faster."""
    rk.waves(WAVES)
    for at in range(0, x.shape[0], BLOCK):
        out.store(at, out.load(at, BLOCK) + scale * x.load(at, BLOCK))


@rk.kernel(configs=[{"ROWS": 1024}, {"ROWS": 32}, {"ROWS": 16}])
def report(out, ROWS: rk.Const[int], OFFSET: rk.Const[int] = 0):
    """Writes which config it has. The first needs 256 KiB of LDS."""
    held = rk.shared((ROWS, 64), rk.i32)
    held.store(rk.full((16, 64), ROWS + OFFSET), (0, 0))
    out.store(0, held.load((0, 0), (16, 64)).max(axis=0))


def arrays(n=8192):
    return np.ones(n, np.float32), np.zeros(n, np.float32)


def chosen(kernel, *args, device=EMULATOR, **keywords):
    return explain(kernel, *args, device=device, **keywords).config


def reported(device=EMULATOR, size=4, **keywords):
    out = np.zeros(size, np.int32)
    report(out, device=device, **keywords)
    return out[0]


def prefer(store, kernel, config, *args):
    """Stores a result as tuning would."""
    plan, device = explain(kernel, *args, device=EMULATOR), rocke.device(EMULATOR)
    place = {"arch": device.arch, "compute_units": device.compute_units, "device": device.name}
    found = {"evidence": "modelled", "call": plan.tuning_call, "results": [[config, 1e-6]]}
    store.append(place | found)


def test_a_call_takes_the_first_config_that_builds(device):
    assert reported(device) == 32
    why = explain(report, np.zeros(4, np.int32), device=device).explanation
    assert "first  ROWS=32" in why and "no     ROWS=1024 (" in why and "LDS" in why


def test_a_constant_or_a_config_overrides_the_choice():
    assert reported(ROWS=48) == reported(config="ROWS=48") == reported(config={"ROWS": 48}) == 48
    assert reported(ROWS=16, config="ROWS=48") == reported(config=report.configs[2]) == 16
    assert chosen(accumulate, *arrays(), BLOCK=1024) == FAST
    assert chosen(accumulate, *arrays(), BLOCK=128) == "BLOCK=128 WAVES=1"
    with pytest.raises(ValueError, match="LDS"):
        reported(ROWS=1024)
    with pytest.raises(TypeError, match="config sets ROW, but the kernel's constants are: ROWS"):
        reported(config={"ROW": 16})


def test_build_and_recipes_take_the_first_config_that_builds():
    wanted = rocke.print_ir(report.build("gfx942", ROWS=32, out="i32:u:4"))
    assert rocke.print_ir(report.build("gfx942", out="i32:u:4")) == wanted
    assert rocke.print_ir(Recipe.of(report).build("gfx942", out="i32:u:4")) == wanted
    with pytest.raises(ValueError, match="LDS"):
        load(Recipe.of(report, ROWS=1024, out="i32:u:4").to_cbor()).lower("gfx942")


def test_a_mistake_in_every_config_names_the_line():
    @rk.kernel(configs=[{"N": 1}, {"N": 2}])
    def faulty(out, N: rk.Const[int]):
        out.store(0, out.lod(0, N))

    with pytest.raises(TypeError, match=r"(?s)test_kernels.py:\d+.*out.lod.*N=1, and no other"):
        faulty(arrays()[0], device=EMULATOR)


@pytest.mark.parametrize(
    ("configs", "said"),
    [
        ({"N": 1}, "a list of dicts"),
        ([{"M": 1}], "sets M, but the parameters are out, N, n"),
        ([{"N": 1}, {}], "N has no default, so every config"),
        ([{"N": 1.5}], "sets N to 1.5"),
        ([{"N": 1, "n": 1}], "n, which is not a Const"),
    ],
)
def test_bad_configs_are_refused(configs, said):
    def function(out, N: rk.Const[int], n: int = 0):
        pass

    with pytest.raises(TypeError, match=said):
        rk.kernel(configs=configs)(function).build()


def test_tuning_finds_the_best_and_leaves_the_tensors_alone(device, store):
    x, out = arrays(32768)
    assert chosen(accumulate, x, out, device=device) == SLOW
    (outcome,) = rocke.tune(lambda: accumulate(x, out, device=device))
    timings = outcome.result.timings
    assert {each.config: each.failure for each in timings} == {FAST: "", SLOW: ""}
    assert timings[0].config == FAST or outcome.result.measured
    assert not out.any()
    assert chosen(accumulate, x, out, scale=2.0, device=device) == timings[0].config
    assert chosen(accumulate, *arrays(100), device=device) == SLOW
    accumulate(x, out, device=device)
    assert (out == 1).all()
    assert rocke.tune(lambda: accumulate(x, out, device=device))[0].resumed


def test_waves_and_stages_are_tuned_as_constants(device, store):
    @rk.kernel(configs=[{"WAVES": 4, "STAGES": 0}, {"WAVES": 2, "STAGES": 2}])
    def product(a, b, c, WAVES: rk.Const[int], STAGES: rk.Const[int]):
        rk.waves(WAVES)
        rk.stages(STAGES)
        sums = c.load((0, 0), (64, 64))
        for k in range(0, a.shape[1], 32):
            sums = rk.mma(a.load((0, k), (64, 32)), b.load((k, 0), (32, 64)), sums)
        c.store((0, 0), sums)

    a, c = np.ones((64, 256), np.float16), np.ones((64, 64), np.float32)
    b = a.copy().T
    (outcome,) = rocke.tune(lambda: product(a, b, c, device=device))
    first, second = outcome.result.timings
    assert not first.failure and not second.failure
    assert chosen(product, a, b, c, device=device) == first.config
    product(a, b, c, device=device)
    assert (c == 257).all()


def test_tuning_reports_what_does_not_build_or_agree(store):
    out = np.zeros(4, np.int32)
    (outcome,) = rocke.tune(lambda: report(out), device=EMULATOR)
    failures = {each.config: each.failure for each in outcome.result.timings}
    assert not failures["ROWS=32"] and "LDS" in failures["ROWS=1024"]
    assert "its out was off" in failures["ROWS=16"]
    with ThreadPoolExecutor(1) as pool:
        how = {"again": True, "check": False, "executor": pool}
        (outcome,) = rocke.tune(lambda: report(out), device=EMULATOR, **how)
    assert sum(not each.failure for each in outcome.result.timings) == 2


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float64", "bfloat16"])
def test_each_candidate_starts_from_the_callers_values(dtype, device, store):
    @rk.kernel(configs=[{"BLOCK": 64}, {"BLOCK": 256}])
    def step(x, same, count, BLOCK: rk.Const[int]):
        for at in rk.tiles(x.shape, BLOCK):
            same.store(at, rk.where(x.load(at, BLOCK) == 0, 100, 0))
            count.atomic_add(rk.full(BLOCK, 0), rk.where(at + rk.arange(BLOCK) < x.shape[0], 1, 0))

    x, count = np.zeros(600, getattr(ml_dtypes, dtype, dtype))[::-2], np.zeros(1, np.int32)
    (outcome,) = rocke.tune(lambda: step(x, x, count, device=device))
    assert [each.failure for each in outcome.result.timings] == ["", ""], outcome
    assert not x.any() and not count.any()


def test_copies_keep_strides_and_shared_memory(device):
    @rk.kernel
    def nothing(a, b, c, d):
        pass

    whole = np.arange(64, dtype=np.int32)
    given = whole[1:33:2], whole[40:8:-1], whole[1:33:2], np.broadcast_to(whole[60:], (3, 4))
    call = KernelCall.of(intercept(nothing, *given))
    copies = pickle.loads(pickle.dumps(call)).tensors(rocke.device(device))
    assert (
        explain(nothing, **copies, device=device).call
        == explain(nothing, *given, device=device).call
    )
    assert copies["b"].address - copies["a"].address == 39 * 4
    assert copies["c"].address == copies["a"].address != given[0].ctypes.data


def adding(amount):
    @rk.kernel(configs=[{"BLOCK": 64}, {"BLOCK": 128}])
    def softmax(x, BLOCK: rk.Const[int], THEN: rk.Const[Callable] = abs, TWICE: rk.Const = False):
        x.store(0, THEN(x.load(0, BLOCK) + amount))

    return softmax


def test_results_belong_to_one_source_and_one_set_of_constants(store):
    x = np.zeros(64, np.float32)
    prefer(store, adding(1), "BLOCK=128", x)
    assert chosen(adding(1), x) == chosen(adding(1), x, TWICE=False) == "BLOCK=128"
    assert chosen(adding(2), x) == chosen(adding(1), x, TWICE=True) == "BLOCK=64"
    assert chosen(adding(1), x, THEN=lambda x: x) == "BLOCK=64"
    assert "tuning" not in explain(rocke.ops.softmax, x, arch="gfx942").explanation
    assert store.read().notes == []


def test_a_stored_config_that_does_not_build_is_passed_over(store):
    prefer(store, report, "ROWS=2048", np.zeros(4, np.int32))
    assert reported() == 32


def test_configs_may_set_functions_and_reals():
    def negated(x):
        return -x

    @rk.kernel(configs=[{"F": negated, "BY": 0.5}, {"F": rk.sqrt, "BY": 4}])
    def apply(x, F: rk.Const[Callable], BY: rk.Const[float]):
        x.store(0, F(x.load(0, 64) * BY))

    x = np.ones((2, 64), np.float32)
    apply(x[0], device=EMULATOR)
    apply(x[1], device=EMULATOR, config=apply.configs[1])
    assert x[:, 0].tolist() == [-0.5, 2]


def test_a_kernel_with_no_configs_is_not_tuned(store):
    @rk.kernel
    def plain(x):
        x[0] = 1

    with pytest.raises(ValueError, match=r"no configurations to search.*configs="):
        rocke.tune(lambda: plain(arrays()[0]), device=EMULATOR)


def test_bench_times_a_kernel_on_copies(device):
    x, out = arrays(32768)
    slow = bench(lambda: accumulate(x, out), device=device, rounds=3)
    fast = bench(lambda: accumulate(x, out, config=FAST, device=device), rounds=3, flops=65536)
    assert (slow.config, fast.config) == (SLOW, FAST) and not out.any()
    time = fast.times["rocke"]
    assert slow.times["rocke"].seconds > 2 * time.seconds or "measured" in fast.evidence
    assert time.terabytes_per_second * time.seconds == pytest.approx(2 * x.nbytes * 1e-12)
    assert time.tflops * time.seconds == pytest.approx(65536e-12)


def test_bench_times_a_kernel_beside_peers(device):
    if rocke.device(device).emulated:
        pytest.skip("peers need a GPU")
    pytest.importorskip("torch")
    x, out = arrays()
    peers = {
        "right": lambda tensors, options: lambda: tensors["out"] + tensors["x"],
        "wrong": lambda tensors, options: lambda: 2 * tensors["x"],
    }
    found = bench(lambda: accumulate(x, out), device=device, rounds=3, peers=peers)
    assert list(found.times) == ["rocke", "right"] and "wrong is left out" in found.notes[0]


def test_the_commands_take_a_kernel(store, tmp_path, capsys):
    def command(verb, *flags):
        assert main([verb, "kernel", f"{__file__}:accumulate", *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    problem = "--problem", "x=f32[8192] out=f32[8192]@x scale=2", "--device", EMULATOR
    assert command("run", *problem)["config"] == SLOW
    assert command("tune", *problem)["problems"][0]["results"][0]["config"] == FAST
    assert command("bench", *problem)["problems"][0]["config"] == FAST
    assert "fastest in tuning" in command("run", *problem, "--explain")["explanation"]
    x = arrays()[0]
    assert chosen(accumulate, x, x) == FAST
    file = str(tmp_path / "kernel.cbor")
    command("compile", "--arch", "gfx942", "--emit", "recipe", "--config", "WAVES=2", "-o", file)
    assert load(file).parameters["WAVES"] == 2
    assert main(["run", "kernel", f"{__file__}:absent", *problem]) == 1
    assert "no kernel absent. It has: accumulate, report" in capsys.readouterr().err


def test_a_problem_may_leave_out_a_scalar_that_has_a_default(store, tmp_path):
    named = "kernel", f"{__file__}:accumulate", "--problem", "x=f32[64] out=f32[64]"
    assert main(["tune", *named, "--device", EMULATOR]) == 0
    assert main(["compile", *named, "--arch", "gfx942", "-o", str(tmp_path / "k.hsaco")]) == 0


def bundled(c, path, kernel, *problems, **more):
    Bundle.create(path, {"mine": kernel}, arches=["gfx942"], problems={"mine": problems}, **more)
    return c.op_from_bundle(c.bundle_open_file(str(path)), "mine")


def test_c_launches_a_bundled_kernel_with_its_tuned_configs(store, tmp_path):
    c, out = c_abi.engine(), np.zeros(8, np.int32)
    gpu = c.device_open(EMULATOR)
    prefer(store, report, "ROWS=16", out)
    op = bundled(c, tmp_path / "b", report, explain(report, out, arch="gfx942"), "out=i32[4]")
    store.path.unlink()  # the machine that serves has no store
    _native.reload_tuning()
    for size, rows in [(8, 16), (4, 32), (12, 32)]:
        out = np.zeros(size, np.int32)
        c.op_run(op, gpu, *tensors(out=out), None, None)
        assert out[0] == rows
    assert c.plan_config(c.plan_create(op, gpu, "out=i32[8]", "ROWS=32")) == "ROWS=32"
    with pytest.raises(c_abi.Failure, match=r"NOT_FOUND.*--problem .*ROWS=48"):
        c.plan_create(op, gpu, "out=i32[8]", "ROWS=48")


def test_a_bundle_serves_other_sizes_with_the_configs_that_it_has(store, tmp_path):
    c = c_abi.engine()
    prefer(store, report, "ROWS=16", np.zeros(7, np.int32))
    op = bundled(c, tmp_path / "b", Recipe.of(report, out="i32:u:4"), "out=i32[7]")
    out = np.zeros(6, np.int32)
    c.op_run(op, c.device_open(EMULATOR), *tensors(out=out), None, None)
    assert out[0] == 16


def test_a_bundle_of_more_candidates_follows_a_later_store(store, tmp_path):
    @rk.kernel(configs=[{"ROWS": 32}, {"ROWS": 1024}, {"ROWS": 16}, {"ROWS": 48}])
    def second(out, ROWS: rk.Const[int]):
        report(out, ROWS)

    c, out = c_abi.engine(), np.zeros(4, np.int32)
    op = bundled(c, tmp_path / "b", second, "out=i32[4]", candidates=2)
    for size, preferred, wanted in [(4, 16, 16), (8, 48, 32)]:
        out = np.zeros(size, np.int32)
        prefer(store, second, f"ROWS={preferred}", out)
        c.op_run(op, c.device_open(EMULATOR), *tensors(out=out), None, None)
        assert out[0] == wanted


def test_the_recipe_of_a_plan_has_its_forms_and_config():
    recipe = Recipe.of(explain(report, np.zeros(3, np.int32), arch="gfx942"))
    assert recipe.parameters == {"out": "i32:u:1", "ROWS": 32, "OFFSET": 0}


def test_an_op_from_a_recipe_follows_the_store_unless_a_constant_is_bound(store):
    c, out = c_abi.engine(), np.zeros(4, np.int32)
    gpu = c.device_open(EMULATOR)
    prefer(store, report, "ROWS=16", out)

    def op_of(**bound):
        file = Recipe.of(report, Path(__file__).parent, **bound).to_cbor()
        return c.op_from_recipe(c.recipe_read(file, len(file)), None, 0)

    for bound, wanted in [({}, 16), ({"ROWS": 48}, 48), ({"OFFSET": 1}, 33)]:
        c.op_run(op_of(**bound), gpu, *tensors(out=out), None, None)
        assert out[0] == wanted
    plan = c.plan_create(op_of(ROWS=48, OFFSET=1), gpu, "out=i32[4]", "OFFSET=2")
    c.plan_launch(plan, *pointers(out=out), None, 0, None)
    assert out[0] == 50
