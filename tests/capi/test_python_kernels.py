"""A Python kernel, served from its recipe or from a bundle."""

import re

import numpy as np
import pytest

import c_abi
import rocke.lang as rk
from c_abi import Failure
from helpers.serving import parameters, pointers, run, tensors, whole_numbers
from rocke.recipes import Bundle, Recipe


@rk.kernel
def affine(
    x: rk.Tensor[1],
    out: rk.Tensor[1],
    s: float = -2.5,
    n: int = 3,
    whole: float = 4,
    negate: bool = True,
    K: rk.Const[int] = 0,
    BLOCK: rk.Const[int] = 1024,
):
    for at in rk.tiles(out.shape, BLOCK):
        value = x.load(at, BLOCK) * s + n + whole + K
        if negate:
            value = -value
        out.store(at, value)


@rk.kernel
def double(x: rk.Tensor[2], out: rk.Tensor[2]):
    for at in rk.tiles(out.shape, (16, 64)):
        out.store(at, x.load(at, (16, 64)) * 2)


@pytest.fixture(scope="module")
def c():
    return c_abi.engine()


@pytest.fixture(scope="module")
def gpu(c):
    with c.owning("device", c.device_open("emu:gfx942")) as device:
        yield device


@pytest.fixture
def bundled(c, prefix, tmp_path):
    def make(kernel, *problems):
        Recipe.of(kernel).save(tmp_path / "recipe")
        words = ["create", "-o", "bundle", "--arch", "gfx942,sm_90a", "--recipe", "recipe"]
        words += [f"--problem={each}" for each in problems]
        run(prefix / "bin/rocke-bundle", *words, cwd=tmp_path)
        return c.op_from_bundle(c.bundle_open_file(str(tmp_path / "bundle")), kernel.__name__)

    return make


def replayed(c, kernel, **values):
    file = Recipe.of(kernel).to_cbor()
    return c.op_from_recipe(c.recipe_read(file, len(file)), *parameters(**values))


def arrays(length):
    return whole_numbers(length, dtype=np.float32), np.full(length, np.nan, np.float32)


def test_scalars_have_their_defaults(c, gpu, bundled):
    for op in (replayed(c, affine), bundled(affine, "x=f32[100] out=f32[100]")):
        x, out = arrays(100)
        plan = c.plan_create(op, gpu, "x=f32[100] out=f32[100]", None)
        assert c.plan_problem(plan).endswith("s=-2.5 n=3 whole=4 negate=yes")
        c.plan_launch(plan, *pointers(x=x, out=out), None, 0, None)
        np.testing.assert_array_equal(out, 2.5 * x - 7)
        c.op_run(op, gpu, *tensors(x=x, out=out), "n=0 negate=no", None)
        np.testing.assert_array_equal(out, 4 - 2.5 * x)


def test_a_scalar_with_no_default_of_its_type_must_be_given(c, gpu):
    @rk.kernel
    def fill(out: rk.Tensor[1], a: float, b: int = 2.5, top: float = float("inf")):
        out.store(0, rk.full(64, a) + b + top)

    op = replayed(c, fill)
    for given, name in (("b=1", "a"), ("a=1", "b")):
        with pytest.raises(Failure, match=f"TYPE: .*needs the argument {name}"):
            c.plan_create(op, gpu, f"out=f32[64] {given}", None)
    assert c.plan_problem(c.plan_create(op, gpu, "out=f32[64] a=1 b=1", None)).endswith("top=inf")


def test_a_configuration_keeps_the_recipes_other_parameters(c, gpu):
    op, (x, out) = replayed(c, affine, K=10), arrays(100)
    for config, k in (("BLOCK=256", 10), ("K=20", 20)):
        plan = c.plan_create(op, gpu, "x=f32[100] out=f32[100]", config)
        c.plan_launch(plan, *pointers(x=x, out=out), None, 0, None)
        np.testing.assert_array_equal(out, 2.5 * x - 7 - k)


@pytest.mark.parametrize("length", [1, 101, 102, 2052])
@pytest.mark.parametrize("offset", [0, 1, 2, 3])
def test_a_bundles_narrowest_form_serves_every_length_and_address(c, gpu, bundled, length, offset):
    op, (x, out) = bundled(affine, "x=f32[7] out=f32[7]"), arrays(length + 8)
    wanted = out.copy()
    wanted[4:-4] = 2.5 * x[offset:][:length] - 7
    c.op_run(op, gpu, *tensors(x=x[offset:][:length], out=out[4:-4]), None, None)
    np.testing.assert_array_equal(out, wanted)


def test_a_narrower_plan_is_for_the_callers_own_addresses(c, gpu, bundled):
    op, (x, out) = bundled(affine, "x=f32[7] out=f32[7]"), arrays(104)
    plan = c.plan_create(op, gpu, "x=f32[102]+8 out=f32[102]", None)
    assert c.plan_problem(plan).startswith("x=f32[102]+8 out=f32[102] ")
    c.plan_launch(plan, *pointers(x=x[2:], out=out), None, 0, None)
    np.testing.assert_array_equal(out[:102], 2.5 * x[2:] - 7)


def test_only_the_width_may_be_narrower(c, gpu, bundled):
    op = bundled(double, "x=f16[3,6] out=f16[3,6]")
    x, out = whole_numbers(20, 72), np.full((20, 72), np.nan, np.float16)
    c.op_run(op, gpu, *tensors(x=x, out=out), None, None)
    np.testing.assert_array_equal(out, 2 * x)
    for other in ("f16[8,7]", "f16[8,8]+2", "f16[8,8]/[1,8]", "bf16[8,8]"):
        with pytest.raises(Failure, match="NOT_FOUND"):
            c.plan_create(op, gpu, f"x={other} out=f16[8,8]", None)


def test_python_makes_a_bundle_for_every_length(c, gpu, tmp_path):
    recipe = Recipe.of(affine, x="f32:u:1", out="f32:u:1")
    Bundle.create(tmp_path / "b", {"k": recipe}, arches=["gfx942"])
    op, (x, out) = c.op_from_bundle(c.bundle_open_file(str(tmp_path / "b")), "k"), arrays(100)
    c.op_run(op, gpu, *tensors(x=x, out=out), None, None)
    np.testing.assert_array_equal(out, 2.5 * x - 7)


@pytest.mark.parametrize("config", [None, "BLOCK=256"])
def test_missing_code_is_refused_with_the_problem_that_adds_it(c, gpu, bundled, config):
    problem = "x=f32[101] out=f32[101]"
    with pytest.raises(Failure, match="NOT_FOUND: .*x=f32:u:1.*It has: .*x=f32:u:4") as failure:
        c.plan_create(bundled(affine), gpu, problem, config)
    advice = re.search("--problem '(.*)'", str(failure.value))[1]
    c.plan_create(bundled(affine, advice), gpu, problem, config)


@rk.kernel
def mirror(x: rk.Tensor[1], out: rk.Tensor[1]):
    out[rk.arange(512)] = x[511 - rk.arange(512)]


def test_a_call_in_place_takes_the_plain_code_only_if_that_is_right(c, gpu, bundled):
    for length in (2048, 2046):
        x = whole_numbers(length, dtype=np.float32)
        expected = 2.5 * x - 7
        c.op_run(bundled(affine, "x=f32[7] out=f32[7]"), gpu, *tensors(x=x, out=x), None, None)
        np.testing.assert_array_equal(x, expected)

    x, problem = np.arange(512, dtype=np.float32), "x=f32[512] out=f32[512]@x"
    with pytest.raises(Failure, match=re.escape(f"--problem '{problem}'")):
        c.op_run(bundled(mirror), gpu, *tensors(x=x, out=x), None, None)
    c.op_run(bundled(mirror, problem), gpu, *tensors(x=x, out=x), None, None)
    np.testing.assert_array_equal(x, np.arange(512)[::-1])
    plan = c.plan_create(bundled(mirror, problem), gpu, "x=f32[512] out=f32[512]", None)
    c.plan_launch(plan, *pointers(x=x, out=x), None, 0, None)
    np.testing.assert_array_equal(x, np.arange(512))
