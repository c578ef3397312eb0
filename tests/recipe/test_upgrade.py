"""A planner launches only code of its own release's kernels, and an upgrade loses nothing."""

import hashlib
import json
import sys
from functools import partial

import numpy as np
import pytest

import c_abi
from helpers.bundles import read_records, write_records
from helpers.serving import CHECKOUT, KEPT, build_folder, run, stand_in_hip, tensors
from rocke import recipes

SUM = "elementwise x=f32[64] y=f32[64] function=add"
PRODUCT = "elementwise x=f32[64] y=f32[64] function=mul"
CANDIDATES = [
    f"{tile} atom=16x16x32 schedule=double store=direct band=8 dies=8 min_waves=2"
    for tile in ("tile=16x64x256 waves=1x4", "tile=32x64x256 waves=2x2")
]
ADVICE = "rocke-bundle upgrade FILE -o FILE"


def bundler(*words, **keywords):
    return run(build_folder() / "bin/rocke-bundle", *words, **keywords)


def upgraded(file):
    return bundler("upgrade", "-", "-o", "-", input=file).stdout


def launch(c, device, file, name, options, *inputs):
    """The failure if there is one, and what became of an output of -1 from inputs of 3."""
    op = c.op_from_bundle(c.bundle_open_memory(file, len(file)), name)
    given = {port: np.full(64, 3, np.float32) for port in inputs}
    out, failure = np.full(64, -1, np.float32), None
    try:
        c.op_run(op, c.device_open(device), *tensors(**given, out=out), options, None)
    except c_abi.Failure as error:
        failure = str(error)
    return [failure, *np.unique(out).tolist()]


def plan_all(c, device, file, *calls):
    """The calls that are refused. Each is the name of an op, a problem and a configuration."""
    bundle, gpu, refused = c.bundle_open_memory(file, len(file)), c.device_open(device), []
    for name, problem, config in calls:
        try:
            c.plan_create(c.op_from_bundle(bundle, name), gpu, problem, config)
        except c_abi.Failure as error:
            refused.append(str(error))
    return refused


def in_full(work, file, *arguments):
    return work(c_abi.engine(), "emu:gfx942", file, *arguments)


def in_runtime(work, file, *arguments, units=304):
    """In a process of its own, with librocke_runtime on a stand-in for HIP."""
    variables = {"ROCKE_HIP_LIBRARY": stand_in_hip(), "FAKE_HIP_GPUS": f"gfx942={units}"}
    variables["PYTHONPATH"] = f"{CHECKOUT}/tests:{CHECKOUT}/tools"
    library = build_folder() / "src/librocke_runtime.so"
    words = [__file__, library, work.__name__, json.dumps(arguments)]
    return json.loads(run(sys.executable, *words, input=file, **variables).stdout)


def add(where, file):
    return where(launch, file, "elementwise", "function=add", "x", "y")


def polynomial(where, file):
    return where(launch, file, "polynomial", None, "x")


@pytest.fixture(scope="module")
def fresh():
    entries = ["--call", SUM, "--recipe", KEPT / "program.cbor"]
    return bundler("create", "-o", "-", "--arch", "gfx942", *entries).stdout


def from_another_release(file, rename=lambda name: name):
    records = {rename(name): value for name, value in read_records(file).items()}
    return records | {"engine": b"another", "producer": b"0.0.1"}


def test_stale_code_is_refused_by_the_runtime_and_compiled_again_by_the_full_library(fresh):
    """The other release's kernels take the same arguments, and multiply."""
    other = recipes.Bundle(bundler("create", "-o=-", "--arch=gfx942", "--call", PRODUCT).stdout)
    records = from_another_release(fresh, lambda name: name + "0" * name.startswith("kernel\n"))
    for name in records:
        if name.startswith("code\n") and name.count("\n") == 4:
            records[name] += b"0"
        elif name.startswith("binary\n"):
            records[name] = other.code(*other, "gfx942")
    stale = write_records(records)
    for call in (add, polynomial):
        failure, out = call(in_runtime, stale)
        assert failure.startswith("NOT_FOUND") and ADVICE in failure and out == -1
        assert call(in_full, stale) == call(in_full, fresh) == call(in_runtime, upgraded(stale))
    assert add(in_full, stale) == [None, 6]


def test_a_bundle_whose_stamps_hold_runs_and_is_left_as_it_is(fresh):
    other = write_records(from_another_release(fresh))
    assert add(in_runtime, other) == [None, 6]
    assert (upgraded(fresh), upgraded(other)) == (fresh, other)


def test_a_kernel_is_found_though_its_spec_was_spelled_differently(fresh):
    def respelled(name):
        return name.replace(" ", ",") if name.startswith("code\ngfx942\n\n") else name

    records = from_another_release(fresh, respelled)
    assert records.keys() != read_records(fresh).keys()
    assert add(in_runtime, write_records(records)) == [None, 6]


def test_a_call_gets_the_kernels_that_it_now_needs(fresh):
    records = from_another_release(fresh)
    steps = [name for name in records if name.startswith("code\ngfx942\n\n")]
    for name in steps:
        records[name.replace("\nelementwise\n", "\nretired\n")] = b"0"
        del records["kernel\ngfx942\n" + records.pop(name).decode()]
    assert ADVICE in add(in_runtime, write_records(records))[0]
    assert upgraded(write_records(records)) == fresh


def test_the_runtime_asks_for_the_upgrade_of_format_1():
    old = (KEPT / "bundle.cbor").read_bytes()
    failure, out = polynomial(in_runtime, old)
    assert "format 1" in failure and ADVICE in failure and out == -1
    assert polynomial(in_runtime, upgraded(old)) == polynomial(in_full, old) == [None, 13]


@pytest.mark.parametrize("name", ["bundle.cbor", "bundle_without_code.cbor"])
def test_an_upgrade_in_place_keeps_every_entry_and_its_code(name, tmp_path):
    (path := tmp_path / name).write_bytes((KEPT / name).read_bytes())
    assert bundler("upgrade", path, "-o", path).stderr == ""
    old, new = recipes.Bundle(KEPT / name), recipes.Bundle(path)
    before, after = json.loads(old.to_json()), json.loads(new.to_json())
    assert (before["version"], after["version"]) == (1, 2)
    assert (before["targets"], before["entries"]) == (after["targets"], after["entries"])
    assert all(old.code(key, arch) == new.code(key, arch) for key in old for arch in old.arches)
    assert upgraded(path.read_bytes()) == path.read_bytes()


def products(m, n, k):
    """Of the kinds that bundle_of_problems.cbor was made for."""
    turned, scales = f"[{k},{n}]/[1,{k}]", f"scale_a=f32[{m},{k // 128}] scale_b=f32[{k // 128},1]"
    quantized = f"a=fp8e4m3fnuz[{m},{k}] b=fp8e4m3fnuz[{k},128]/[1,{k}] {scales} out=bf16[{m},128]"
    yield from (("gemm", quantized, config) for config in [None, *CANDIDATES])
    yield "gemm", f"a=f32[{m},{k}] b=f32{turned}", None
    yield "plain", f"a=f16[{m},{k}] b=f16{turned}", None
    yield "plain", f"a=bf16[{m},{k}] b=i8{turned} scale_b=f32[1,{n}]", None


def test_an_upgrade_serves_all_that_the_old_bundle_did():
    """Its scaled products now take other kernels, and it has the text of only one of them."""
    file = upgraded((KEPT.with_name("v1_more") / "bundle_of_problems.cbor").read_bytes())
    calls = [*products(16, 96, 256), *products(500, 1024, 2048)]
    for units in (304, 38):
        assert in_runtime(plan_all, file, *calls, units=units) == []
    (refusal,) = in_runtime(plan_all, file, ("softmax", "x=f32[8]", None))
    assert "Add this call" in refusal and ADVICE not in refusal


def test_an_upgrade_finds_the_call_of_a_stored_spec_that_is_now_refused():
    stored = read_records((KEPT.with_name("v1_more") / "bundle_of_problems.cbor").read_bytes())
    records = {name + " retired=1" * ("b_dtype=i8" in name): stored[name] for name in stored}
    assert records.keys() != stored.keys()
    *_, widening = products(16, 96, 256)
    assert in_runtime(plan_all, upgraded(write_records(records, version=1)), widening) == []


def test_a_kept_bundle_of_format_2_runs():
    file = (KEPT.with_name("v2") / "bundle.cbor").read_bytes()
    assert hashlib.sha256(file).hexdigest()[:16] == "7d862bf2e97fe170"
    for where, each in ((in_full, file), (in_runtime, upgraded(file))):
        assert (add(where, each), polynomial(where, each)) == ([None, 6], [None, 13])


def test_an_upgrade_that_fails_leaves_the_file(tmp_path):
    damaged = bytearray((KEPT / "bundle.cbor").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (path := tmp_path / "bundle").write_bytes(damaged)
    assert "damaged" in bundler("upgrade", path, "-o", path, status=1).stderr
    assert path.read_bytes() == damaged
    for words in ([path], ["-o", path], [path, path], [path, "-o", path, "-o", path]):
        assert "one file and -o FILE" in bundler("upgrade", *words, status=2).stderr


def test_a_call_that_is_now_refused_is_named_and_kept(fresh):
    name = "call\ngfx942\nsoftmax x=f32[8] axis=5\n"
    done = bundler("upgrade", "-", "-o=-", input=write_records(read_records(fresh) | {name: b""}))
    assert 'refuses "softmax x=f32[8] axis=5" on gfx942' in done.stderr
    assert name in read_records(done.stdout)


def test_a_newer_format_is_refused_by_name(fresh):
    with pytest.raises(ValueError, match="version 3.*Use a newer rocke"):
        recipes.Bundle(write_records(read_records(fresh), version=3))


if __name__ == "__main__":
    _, library, work, arguments = sys.argv
    served = partial(globals()[work], c_abi.Library(library), "hip:0", sys.stdin.buffer.read())
    print(json.dumps(served(*json.loads(arguments))))
