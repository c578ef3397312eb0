"""Files that earlier releases wrote still open, and their kernels still compute the same."""

import hashlib
import json

import numpy as np
import pytest

import c_abi
from helpers.serving import KEPT, SCALED, parameters, scaled, tensors, whole_numbers
from rocke import recipes

FORMS = pytest.mark.parametrize("form", ["cbor", "json"])


@pytest.fixture(scope="module")
def c():
    return c_abi.engine()


def test_the_version_that_is_written_has_kept_files_and_none_was_rewritten():
    version = json.loads(recipes.Recipe.of_spec("zero", "").to_json())["version"]
    assert KEPT.with_name(f"v{version}").is_dir()
    contents = b"".join(path.read_bytes() for path in sorted(KEPT.iterdir()))
    assert hashlib.sha256(contents).hexdigest()[:16] == "97a03c9000dbfe11"


@pytest.mark.parametrize("form", ["cbor", "json", "ir"])
def test_a_kernel(c, form):
    file, gpu = (KEPT / f"kernel.{form}").read_bytes(), c.device_open("emu:gfx950")
    binary = c.kernel_compile(c.kernel_read(file, len(file)), None)
    assert scaled(c, gpu, c.function_load(gpu, binary, len(binary), "scale")) == SCALED


@FORMS
def test_a_recipe_of_the_kernel_language(c, form):
    recipe = c.recipe_read_file(str(KEPT / f"program.{form}"))
    op = c.op_from_recipe(recipe, *parameters(DEGREE=3, SIGNS="alternating"))
    x, out = whole_numbers(300, dtype=np.float32), np.full(300, np.nan, np.float32)
    c.op_run(op, c.device_open("emu:gfx1151"), *tensors(x=x, out=out), None, None)
    np.testing.assert_array_equal(out, 1 - x + x**2 - x**3)


def test_a_program_keeps_the_meaning_of_its_revision(c):
    """Its atomic adds a tile to one element, its lists are values, and its float is an f32."""
    recipe = c.recipe_read_file(str(KEPT.with_name("v1_more") / "totals.json"))
    out = np.zeros(5)
    op = c.op_from_recipe(recipe, None, 0)
    c.op_run(op, c.device_open("emu:gfx942"), *tensors(out=out), None, None)
    assert out.tolist() == [64, 1, 5, 5, np.float32(0.1)]


@FORMS
def test_a_recipe_of_a_library_family(c, form):
    path = KEPT / f"library.{form}"
    assert recipes.load(path).parameters["tile_n"] == 64
    assert "mfma.f32.16x16x16f16" in recipes.load(path).lower(tile_n=128)
    op = c.op_from_recipe(c.recipe_read_file(str(path)), *parameters(tile_n=128))
    a, b, out = whole_numbers(70, 40), whole_numbers(72, 40).T, np.full((70, 72), np.nan, "f2")
    c.op_run(op, c.device_open("emu:gfx942"), *tensors(a=a, b=b, out=out), None, None)
    np.testing.assert_array_equal(out, a.astype(float) @ b)


def test_bundles(c):
    bundle, plain = (recipes.Bundle(KEPT / f"bundle{end}.cbor") for end in ("", "_without_code"))
    assert (list(bundle), list(plain)) == (["polynomial", "scale"], ["gemm64", "scale"])
    assert (bundle.arches, plain.arches) == (["gfx1201", "gfx942", "sm_90a"], [])
    assert bundle["scale"] == plain["scale"] == recipes.load(KEPT / "kernel.cbor")
    assert bundle["polynomial"].to_json() == recipes.load(KEPT / "program.cbor").to_json()
    assert plain["gemm64"].to_json() == recipes.load(KEPT / "library.cbor").to_json()
    assert b".entry scale" in bundle.code("scale", "sm_90a")
    opened = c.bundle_open_file(str(KEPT / "bundle.cbor"))
    for gpu in map(c.device_open, ("emu:gfx942", "emu:gfx1201")):
        assert scaled(c, gpu, c.function_from_bundle(opened, "scale", gpu)) == SCALED
