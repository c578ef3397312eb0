"""rocke-replay and rocke-bundle, from the installed package after it has been moved."""

import json
import shlex
from functools import partial

import pytest

import rocke
from helpers.serving import KEPT, replay_command, run
from rocke import catalogue, recipes
from rocke.cli import main

OPS = list(catalogue.kinds())
PROGRAM, BUNDLE = KEPT / "program.cbor", KEPT / "bundle.cbor"
CALL = "softmax x=f32[8,64]"


@pytest.fixture
def replay(prefix):
    return partial(run, replay_command(prefix))


@pytest.fixture
def bundle(prefix):
    return partial(run, prefix / "bin/rocke-bundle")


def test_a_replay_command_that_is_named_but_missing_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_REPLAY_CLI", str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match="ROCKE_REPLAY_CLI"):
        replay_command(tmp_path)


def test_a_failed_replay_shows_its_stderr(replay):
    with pytest.raises(AssertionError, match='rocke-replay: cannot read "nowhere"'):
        replay("--recipe", "nowhere")


@pytest.mark.parametrize("op", OPS)
def test_a_recipe_from_rocke_compile_replays_to_its_llvm_ir(replay, tmp_path, op):
    arch = ("gfx950", "sm_90a", "gfx1201", "gfx942")[OPS.index(op) % 4]
    file = tmp_path / ("recipe.json" if OPS.index(op) % 3 else "recipe.cbor")
    for form, path in (("recipe", file), ("ll", tmp_path / "ll")):
        assert main(["compile", op, "--arch", arch, "--emit", form, "-o", str(path)]) == 0
    assert file.read_bytes().startswith(b"{") == (file.suffix == ".json")
    assert file.stat().st_size < 17 << 10
    assert replay("--recipe", file).stdout == (tmp_path / "ll").read_bytes()


def test_compile_says_how_to_get_the_kernels_that_it_leaves_out(bundle, tmp_path, capsys):
    def note(*problem):
        assert main(["compile", *problem, "--arch", "gfx942", "--emit", "ir"]) == 0
        return capsys.readouterr().err

    assert note("softmax") == ""
    said, command = note("reduce", "-m", "1", "-n", "1000000").splitlines()
    assert "main kernel of 2 launches" in said
    bundle(*shlex.split(command)[1:], cwd=tmp_path)
    assert recipes.Bundle(tmp_path / "FILE").arches == ["gfx942"]


def test_each_source_and_form(replay, tmp_path):
    recipe = recipes.load(PROGRAM).bind(DEGREE=4, SIGNS="alternating")
    flags = ["--arch=MI300X", "--int", "DEGREE=4", "--str", "SIGNS=alternating"]
    wanted = recipe.lower("gfx942", "llvm20").encode()
    assert wanted != recipe.lower("gfx942", "llvm20", DEGREE=3).encode()
    assert replay("--recipe", PROGRAM, *flags, "--flavor", "llvm20").stdout == wanted
    assert replay("--recipe", PROGRAM, *flags, ROCKE_LLVM_FLAVOR="llvm20").stdout == wanted
    emit = partial(replay, "--bundle", BUNDLE, "--key", "polynomial", *flags, "--emit")
    assert emit("binary").stdout == rocke.compile_kernel(recipe.build("gfx942")).hsaco
    assert emit("binary", "--flavor", "llvm22").stdout == emit("binary").stdout
    assert emit("json").stdout.decode() == recipe.to_json()
    emit("cbor", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == recipe.to_cbor()
    finished = recipes.FinishedKernel.of(recipe.build("gfx942")).to_cbor()
    for file in (emit("ir").stdout, finished):
        assert replay("--ir", "-", "--flavor", "llvm20", input=file).stdout == wanted


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "give one of --ir, --recipe and --bundle"),
        (["--bundle", BUNDLE], 2, "--bundle and --key go together"),
        (["--recipe", PROGRAM, "--int", "DEGREE=2.5"], 2, "not an integer"),
        (["--recipe", PROGRAM, "--arch", "gfx9420"], 2, "gfx9420"),
        (["--recipe", PROGRAM, "--flavor", "llvm21"], 2, "llvm21"),
        (["--recipe", PROGRAM, "--emit"], 2, "--emit needs a value"),
        (["--recipe", PROGRAM, "--int", "N=1"], 1, 'no parameter "N"'),
        (["--recipe", PROGRAM, "--int", "DEGREE=99999"], 1, "polynomial.py:23"),
        (["--recipe", PROGRAM, "-o", "/dev/full"], 1, "cannot write"),
        (["--recipe", "/dev/zero"], 1, "over the limit"),
        (["--recipe", BUNDLE], 1, "this is a bundle"),
        (["--ir", PROGRAM], 1, "this is a recipe"),
        (["--bundle", PROGRAM, "--key", "k"], 1, "not a rocke bundle"),
        (["--bundle", BUNDLE, "--key", "k"], 1, 'no key "k"'),
    ],
)
def test_replay_says_what_is_wrong(replay, words, status, message):
    done = replay(*words, status=status)
    assert message in done.stderr and done.stdout == b""


def test_a_bundle_is_the_same_in_any_order_and_from_python(bundle, tmp_path):
    entries = [["--ir", KEPT / "kernel.ir"], ["--call", CALL, "--key", "rows"]]
    entries.append(["--recipe", PROGRAM, "--int", "DEGREE=3", "--key", "cubic"])
    create = partial(bundle, "create", "-o", "-")
    file = create("--arch", "gfx942,sm_90a", *sum(entries, []), ROCKE_CACHE_MB=0).stdout
    assert file == create("--arch=h100", "--arch=gfx942", *sum(entries[::-1], [])).stdout

    assert bundle("list", "-", input=file).stdout.decode().splitlines()[1:] == [
        "recipe  any      cubic",
        "recipe  gfx942   rows",
        "recipe  sm_90a   rows",
        "kernel  any      scale",
    ]
    view = json.loads(bundle("list", "-", "--json", input=file).stdout)
    cubic = recipes.load(PROGRAM).bind(DEGREE=3)
    code = rocke.compile_kernel(cubic.build("gfx942")).hsaco
    assert view["entries"][0]["document"] == json.loads(cubic.to_json())
    assert view["entries"][0]["code_bytes"]["gfx942"] == len(code)
    assert recipes.Bundle(file).code("cubic", "gfx942") == code

    (tmp_path / "calls").write_bytes(f"\ufeff# rows\r\n{CALL} # small\r\n\r\n".encode())
    recipes.Bundle.create(tmp_path / "python", calls=CALL, arches="gfx942")
    from_list = create("--arch", "gfx942", "--calls", tmp_path / "calls").stdout
    assert from_list == (tmp_path / "python").read_bytes()


def test_the_built_in_compiler_makes_a_binary_under_any_flavor(replay):
    binary = partial(replay, "--recipe", PROGRAM, "--emit", "binary")
    assert binary("--flavor", "llvm20").stdout == binary().stdout


def test_a_list_of_calls_is_read_as_it_was_typed_or_refused_by_line(bundle):
    create = partial(bundle, "create", "-o", "-", "--arch", "gfx942", "--calls", "-")
    typed = create(input=b"# rows\rsoftmax x=f32[8, 64]/[ 64, 1 ]\r").stdout
    assert typed == create(input=b"softmax x=f32[8,64]").stdout
    assert "line 2: unknown op" in create(input=b"\nsoftmix", status=1).stderr
    assert "has no calls" in create(input=b"# none\n", status=1).stderr
    assert "as UTF-8" in create(input=CALL.encode("utf-16"), status=1).stderr


def test_a_bundle_takes_specs_and_further_problems(bundle):
    create = partial(bundle, "create", "-o", "-", "--arch", "gfx942")
    spec = recipes.Bundle(create("--spec", "zero").stdout)
    assert spec["zero"].lower() == recipes.Recipe.of_spec("zero", "", "gfx942").lower()
    halves = create("--recipe", PROGRAM, "--problem", "x=f16[7] out=f32[7]").stdout
    assert b"x=f16:u:1" in halves and b"x=f16:u:1" not in create("--recipe", PROGRAM).stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "at least one entry"),
        (["--key", "k"], 2, "comes after the entry"),
        (["--call", CALL, "--int", "N=1"], 2, "--int does not go with --call"),
        (["--call", CALL, "--candidates", "0"], 2, "positive number or all"),
        (["--call", CALL], 1, "the bundle needs one"),
        (["--spec", "gemm tile=0x0x0"], 1, '--spec "gemm tile=0x0x0"'),
        (["--recipe", PROGRAM, "--recipe", PROGRAM, "--int", "DEGREE=1"], 1, "two entries have"),
    ],
)
def test_bundle_says_what_is_wrong_and_writes_nothing(bundle, tmp_path, words, status, message):
    assert message in bundle("create", "-o", tmp_path / "out", *words, status=status).stderr
    assert not (tmp_path / "out").exists()
