"""The package of `cmake --install`, after its prefix has been moved."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import c_abi
import rocke
from helpers.serving import CHECKOUT, KEPT, build_folder, run, stand_in_hip
from rocke import recipes

HEADERS = {
    "librocke.so": ("base.h", "core.h", "runtime.h", "rocke.h"),
    "librocke_runtime.so": ("base.h", "runtime.h"),
}


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    """The installed copy of examples/c, built. The bundle lacks the stand-in's gfx90a."""
    folder = tmp_path_factory.mktemp("examples")
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DARCHS=gfx942;gfx1201"]
    settings.append("-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Wextra -Werror")
    run("cmake", "-S", prefix / "share/rocke/examples", "-B", folder, "-G", "Ninja", *settings)
    run("cmake", "--build", folder, "-j1")
    return folder


def text_of(*words, **more):
    return run(*words, **more).stdout.decode()


def libraries_of(program):
    return " ".join(re.findall(r"^\s*(\S+) =>", text_of("ldd", program), re.M))


def test_nothing_leads_back_to_the_source_the_build_or_the_first_prefix(prefix, examples):
    texts = [text_of("ninja", "-C", examples, "-t", tool) for tool in ("deps", "commands")]
    for path in filter(Path.is_file, prefix.rglob("*")):
        if path.parent.name == "bin" or ".so" in path.name:
            texts.append(text_of("readelf", "-d", path))
        elif path.suffix != ".a":
            texts.append(path.read_text())
    assert "moved here/include/rocke/rocke.h" in texts[0]
    for place in (CHECKOUT, build_folder(), prefix.with_name("first")):
        assert not [text for text in texts if f"{place}/" in text]


def test_a_c_program_replays_a_recipe_at_two_values(prefix, examples, device):
    recipe = prefix / "share/rocke/examples/polynomial.json"
    assert text_of(examples / "replay", recipe, device, cwd=examples).splitlines() == [
        f"degree {degree} on {device}: 1000 of 1000 right" for degree in (2, 5)
    ]


def test_that_recipe_is_what_its_python_script_writes(prefix, tmp_path):
    script = prefix / "share/rocke/examples/polynomial.py"
    run(sys.executable, script, tmp_path / "new", PYTHONPATH=Path(rocke.__file__).parents[1])
    shipped, new = map(recipes.load, (script.with_suffix(".json"), tmp_path / "new"))
    assert shipped.lower(SIGNS="alternating") == new.lower(SIGNS="alternating")


def test_that_program_can_fail_and_links_no_python(prefix, examples, tmp_path):
    wrong = (prefix / "share/rocke/examples/polynomial.json").read_text().replace('"*"', '"+"')
    (tmp_path / "wrong.json").write_text(wrong)
    said = text_of(examples / "replay", tmp_path / "wrong.json", "emu:gfx942", status=1)
    assert "of 1000 right" in said and "1000 of" not in said
    assert "librocke.so.1" in libraries_of(examples / "replay")
    assert not re.search("python|LLVM", libraries_of(examples / "replay"))


def test_the_core_alone_builds_and_lowers_a_kernel(examples):
    assert not re.search("rocke|LLVM", libraries_of(examples / "lower"))
    assert not re.search(r"\b(llvm|lld)::| LLVM", text_of("nm", "-C", examples / "lower"))
    text = text_of(examples / "lower", "gfx942")
    assert "define amdgpu_kernel void @scale" in text and "fmul float" in text


def test_the_core_is_configured_where_there_is_no_llvm(tmp_path):
    done = run("cmake", "-S", CHECKOUT, "-B", tmp_path, "-DROCKE_PYTHON=OFF", LLVM_DIR=tmp_path)
    assert "Only librocke_core.a will be built" in done.stderr
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    assert any("rocke_recipe" in each["command"] for each in commands)
    flags = " ".join(each["command"] for each in commands).replace(str(tmp_path), "")
    assert not re.search(r"(-I|-isystem )\S*llvm", flags.replace(str(CHECKOUT), ""))


def test_a_program_serves_its_embedded_bundle_with_the_runtime_alone(prefix, examples):
    assert re.findall(r"\S*(?:rocke|LLVM|python)\S*", libraries_of(examples / "bundled")) == [
        "librocke_runtime.so.1"
    ]
    assert (prefix / "lib/librocke_runtime.so").stat().st_size < 5_000_000
    assert "the emulator is in rocke::rocke" in run(examples / "bundled", "emu", status=1).stderr
    hip = {"ROCKE_HIP_LIBRARY": stand_in_hip()}
    for name in ("hip:0", "hip:1"):
        assert text_of(examples / "bundled", name, **hip).endswith(f"{name}: 1920 of 1920 right\n")
    missing = run(examples / "bundled", "hip:2", status=1, **hip).stderr
    assert "error 3: the bundle has no code for gfx90a; it has code for gfx1201, gfx942" in missing


def test_a_launch_uses_the_callers_device_and_stream(prefix, tmp_path):
    call = "gemm a=f16[24,512] b=f16[512,40] out=f32[24,40] split_k=2"
    recipes.Bundle.create(tmp_path / "bundle", calls=[call], arches=["gfx1201"])
    script, library = Path(__file__).with_name("on_hip.py"), prefix / "lib/librocke_runtime.so"
    path = f"{CHECKOUT}/tests:{CHECKOUT}/tools"
    said = text_of(
        sys.executable, script, library, stand_in_hip(), tmp_path / "bundle", PYTHONPATH=path
    )
    assert said == "both launches were right\n"


@pytest.mark.parametrize("library", HEADERS)
def test_a_library_exports_its_headers_and_nothing_foreign(prefix, library):
    path = prefix / "lib" / library
    assert f"soname: [{library}.1]" in text_of("readelf", "-d", path)
    lines = text_of("nm", "-DC", "--defined-only", path).splitlines()
    symbols = [line.split(maxsplit=2)[2] for line in lines if " A " not in line]
    private = [name for name in symbols if name.endswith("@@ROCKE_PRIVATE")]
    version = "ROCKE_1" if library == "librocke.so" else "ROCKE_RUNTIME_1"
    declared = c_abi.declarations(*HEADERS[library])
    assert set(symbols) - set(private) == {f"{name}@@{version}" for name in declared}
    assert not [name for name in private if re.search(r"\b(llvm|lld)::", name)]


def test_no_function_of_abi_1_has_changed():
    declared = c_abi.declarations(*HEADERS["librocke.so"])
    now = {
        f"{result} {name}({', '.join(re.sub(r' [a-z_]+$', '', p.strip()) for p in taken)})"
        for name, (result, taken) in declared.items()
    }
    kept = set(Path(__file__).with_name("abi_1.txt").read_text().splitlines())
    assert kept - now == set(), "programs built earlier would break"
    assert now - kept == set(), "add these to abi_1.txt"


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
@pytest.mark.parametrize(
    ("module", "source", "words"),
    [("rocke-core", "lower.c", []), ("rocke", "replay.c", [KEPT / "program.cbor", "emu:gfx950"])],
)
def test_pkg_config_is_enough(prefix, tmp_path, module, source, words):
    found = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    assert text_of("pkg-config", "--modversion", module, **found).strip() == rocke.__version__
    flags = shlex.split(text_of("pkg-config", "--cflags", "--libs", module, **found))
    run("cc", prefix / "share/rocke/examples" / source, *flags, "-o", tmp_path / "program")
    assert text_of(tmp_path / "program", *words, LD_LIBRARY_PATH=prefix / "lib")
