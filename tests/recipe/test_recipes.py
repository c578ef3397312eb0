"""Kernels, recipes and bundles from Python, and what their readers refuse."""

import json
import pickle
import re
import runpy
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.serving import CHECKOUT, KEPT, run
from rocke.recipes import Bundle, FinishedKernel, Recipe, _reader, load

KERNEL, PROGRAM, LIBRARY = (KEPT / f"{name}.json" for name in ("kernel", "program", "library"))


def edited(path, **changes):
    return json.dumps(json.loads(path.read_text()) | changes).encode()


def without_engine(file):
    return FinishedKernel(*_reader.read_finished(file, "it is hidden"))


@pytest.mark.parametrize(
    ("lesson", "arch", "values"),
    [
        ("1_vector_add", "gfx1151", {"BLOCK": 384}),
        ("2_softmax", "gfx942", {"ROWS": 2, "WIDTH": 128}),
        ("5_fast_gemm", "gfx950", {"a": "f16:nu:8", "b": "f16:un:8"}),
        ("5_fast_gemm", "sm_90a", dict.fromkeys("abc", "bf16:nu:8:tma")),
        ("7_flash_attention", "gfx1201", dict.fromkeys("qkv", "f16:nnnu:8") | {"CAUSAL": True}),
    ],
)
def test_a_saved_python_kernel_gives_the_bytes_of_the_function(lesson, arch, values, tmp_path):
    names = runpy.run_path(str(CHECKOUT / f"examples/tutorial/{lesson}.py"))
    kernel = [each for each in names.values() if isinstance(each, rk.Kernel)][-1]
    wanted = rocke.lower_kernel_to_llvm(kernel.build(arch, **values))
    for name in ("recipe.cbor", "recipe.json"):
        Recipe.of(kernel).save(tmp_path / name)
        assert load(tmp_path / name).lower(arch, **values) == wanted
        assert (tmp_path / name).stat().st_size < 17 << 10
    assert FinishedKernel.of(kernel.build(arch, **values)).lower() == wanted


def test_a_library_recipe_gives_the_kernel_of_any_other_setting():
    a = np.zeros((64, 64), np.float16)

    def plan(config):
        return rocke.ops.explain(rocke.ops.gemm, a, a, config=config, arch="gfx942")

    recipe = load(Recipe.of(plan("tile=64x64x32 waves=2x2 atom=16x16x16")).to_cbor())
    other = plan("tile=128x64x32 waves=2x2 atom=16x16x16 band=3").kernel
    assert recipe.lower(tile_m=128, band=3) == rocke.lower_kernel_to_llvm(other) != recipe.lower()


def test_a_recipe_is_pickled_and_takes_its_target_by_keyword():
    recipe = load(KEPT / "program.cbor")
    again = pickle.loads(pickle.dumps(recipe))
    assert again.lower(arch="gfx1201", llvm_flavor="llvm20") == recipe.lower("gfx1201", "llvm20")
    assert again.build(arch="gfx1201").arch == "gfx1201"


def test_parameters_are_checked():
    @rk.kernel
    def fill(out: rk.Tensor[1], N: rk.Const[int]):
        out.store(0, rk.zeros(N))

    with pytest.raises(ValueError, match="no default for N"):
        Recipe.of(fill)
    recipe = Recipe.of(fill, N=np.int64(64))
    assert recipe.parameters == {"out": "f32:u:4", "N": 64}
    with pytest.raises(TypeError, match="integer or a string, not 1.5"):
        recipe.bind(N=1.5)
    with pytest.raises(ValueError, match="64 bits"):
        recipe.bind(N=2**63)
    with pytest.raises(TypeError, match="FinishedKernel.of"):
        Recipe.of(recipe.build())
    with pytest.raises(ValueError, match="one word"):
        load(LIBRARY).bind(a="r8 tile=1x1x1")
    with pytest.raises(ValueError, match="colour"):
        load(LIBRARY).build(colour="red")


@pytest.mark.parametrize("path", [KERNEL, PROGRAM, LIBRARY], ids=lambda path: path.stem)
def test_another_cbor_library_reads_and_writes_the_same_map(path):
    cbor2 = pytest.importorskip("cbor2")
    file = load(path).to_cbor()
    fields = cbor2.loads(file)
    assert fields.pop("crc32") == zlib.crc32(file[:-4]).to_bytes(4, "big")
    assert fields == json.loads(load(file).to_json())
    assert load(cbor2.dumps(fields, canonical=True)).to_cbor() == file
    assert list(cbor2.loads((KEPT / "bundle.cbor").read_bytes()))[2:] == ["index", "data"]


@pytest.mark.parametrize("path", [KERNEL, PROGRAM, LIBRARY], ids=lambda path: path.stem)
def test_a_bom_and_crlf_change_nothing(path):
    file = ("\ufeff" + path.read_text().replace("\n", "\r\n")).encode()
    assert load(file).to_cbor() == load(path).to_cbor()
    assert path != KERNEL or without_engine(file) == load(path)


@pytest.mark.parametrize(
    ("read", "name"), [(load, "program"), (load, "kernel"), (without_engine, "kernel")]
)
def test_every_cut_and_every_changed_byte_of_cbor_is_refused(read, name):
    file = (KEPT / f"{name}.cbor").read_bytes()
    assert read(file).to_json() == load(KEPT / f"{name}.json").to_json()
    for at in range(len(file)):
        changed = file[:at] + bytes([file[at] ^ 1 << at % 8]) + file[at + 1 :]
        for damaged in (file[:at], changed):
            with pytest.raises(ValueError):
                read(damaged)


def many_parameters(count):
    return [{"name": f"p{i}", "default": "x" * 999} for i in range(count)]


# Functions, so that the large ones exist only while they are tested.
REFUSED = {
    "newer": (lambda: edited(KERNEL, version=2), "version 2.*Use a newer rocke"),
    "foreign": (lambda: b'{"schema": "rocke.ir/v1"}', "AMD's rocKE cannot be read"),
    "utf-16": (lambda: KERNEL.read_text().encode("utf-16"), "UTF-8"),
    "unknown field": (lambda: edited(KERNEL, colour=1), 'unknown field "colour"'),
    "wrong kind": (lambda: edited(LIBRARY, spec=1), '"spec" must be a string'),
    "other name": (lambda: edited(KERNEL, name="other"), "does not have the name"),
    "other parameters": (lambda: edited(PROGRAM, parameters=[]), "not those of its program"),
    "open spec": (lambda: edited(LIBRARY, spec="tile={t}"), 'no parameter for "{t}"'),
    "size": (lambda: b"{" + b" " * (64 << 20), "the limit is 67108864"),
    "deep json": (lambda: b'{"a":' + b"[" * 10**6, "deeper than the limit of 256"),
    "deep cbor": (lambda: b"\xa1\x61a" + b"\x81" * 10**6, "deeper than the limit of 256"),
    "deep string": (lambda: b"\xa1" + b"\x7f" * 10**6, "indefinite length"),
    "long list": (lambda: b"\xa1\x61a\x9b" + b"\xff" * 8, "cut short"),
    "items": (lambda: b'{"a":[' + b"0," * (1 << 21), "limit of 2097152 items"),
    "parameters": (lambda: edited(LIBRARY, parameters=many_parameters(257)), "limit is 256"),
    "expansion": (
        lambda: edited(LIBRARY, parameters=many_parameters(1), spec="{p0}" * 999),
        "expands past the limit",
    ),
    "long name": (
        lambda: PROGRAM.read_bytes().replace(b'"total"', b'"%b"' % (b"t" * 5000)),
        "limit of 4096 bytes",
    ),
    "huge tile": (
        lambda: LIBRARY.read_bytes().replace(b'"default":64', b'"default":1073741824'),
        "tile",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_past_a_limit_or_of_another_kind_is_refused(case):
    make, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        load(make()).build()


@pytest.mark.parametrize("number", ["1e108", "-1e108", "2.5", "true", str(2**64 - 1), str(2**64)])
@pytest.mark.parametrize(
    ("place", "what"),
    [
        (r'("version": )1', '"version"'),
        (r'("default":)2(?=,"name")', '"default"'),
        (r'("default":)2(?=,"kind")', "the default of DEGREE"),
        (r'("rank":)1', "the number of axes of x"),
        (r'("function",)14', "a node's line"),
        (r'("integer",18,)256', "a node's value"),
    ],
)
def test_no_other_number_is_cast_to_an_integer(place, what, number):
    with pytest.raises(ValueError, match=f"{what} must be an integer from"):
        load(re.sub(place, rf"\g<1>{number}", PROGRAM.read_text(), count=1).encode())


@pytest.mark.parametrize("case", ["newer", "foreign", "unknown field", "size", "deep json"])
def test_the_python_reader_refuses_them_too(case):
    with pytest.raises(ValueError):
        without_engine(REFUSED[case][0]())


@pytest.mark.parametrize(
    "work", ["len(range(4096))", "len(long)", "long + (1,)", "(0,) * 8000", "long[1:]"]
)
def test_work_on_long_sequences_counts_toward_the_limit_of_steps(work, tmp_path):
    """Each loop has under a tenth of the limit in syntax alone."""
    (tmp_path / "slow.py").write_text(
        "import rocke.lang as rk\n@rk.kernel\ndef slow(out):\n    long = (0,) * 8000\n"
        f"    for i in rk.unroll(range(4096)):\n        {work}\n"
    )
    recipe = Recipe.of(runpy.run_path(str(tmp_path / "slow.py"))["slow"])
    with pytest.raises(ValueError, match="the kernel is too large"):
        recipe.build()


def test_a_saved_kernel_lowers_where_the_extension_cannot_load():
    script = (
        "import sys; sys.modules['rocke._native'] = None; from rocke import recipes\n"
        "sys.stdout.write(recipes.load(sys.argv[1]).lower('gfx942', 'llvm20'))"
    )

    def lower(path, **more):
        package = Path(rocke.__file__).parents[1]
        return run(sys.executable, "-c", script, path, PYTHONPATH=package, **more)

    wanted = load(KERNEL).lower("gfx942", "llvm20").encode()
    assert lower(KEPT / "kernel.cbor", ROCKE_CPP_STRICT=0).stdout == wanted
    assert "ROCKE_CPP_STRICT needs" in lower(KERNEL, status=1, ROCKE_CPP_STRICT=1).stderr
    assert "a rocke.recipe needs the C++ engine" in lower(KEPT / "program.cbor", status=1).stderr


def test_a_bundle_is_a_mapping_that_names_what_it_lacks(tmp_path):
    tied = FinishedKernel.of(load(PROGRAM).build("gfx942"))
    bundle = Bundle.create(tmp_path / "b", {"é k": tied, "open": load(PROGRAM)}, arches=["gfx942"])
    assert (len(bundle), bundle["é k"], bundle.get("é")) == (2, tied, None)
    with pytest.raises(ValueError, match="for gfx942, but not for gfx950"):
        bundle.entry("é k", "gfx950")
    with pytest.raises(ValueError, match="no code for gfx950.*--arch gfx950"):
        bundle.code("open", "gfx950")
    with pytest.raises(ValueError, match="not one of the bundle's targets"):
        Bundle.create(tmp_path / "other", {"k": tied}, arches=["gfx950"])
    with pytest.raises(ValueError, match="cannot be a key"):
        Bundle.create(tmp_path / "other", {"a\nb": tied})
    (tmp_path / "b").write_bytes(b"")
    with pytest.raises(ValueError, match="cut short while it was open"):
        bundle["open"]
