"""IRBuilder, as a program written for rocKE uses it."""

import copy
import inspect
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rocke
from helpers.lanes import Lanes
from rocke.core.arch import ArchTarget, known_arches
from rocke.core.ir import F16, F32, I1, I32, I64, IRBuilder, PtrType, TemporalHint, VectorType
from rocke.runtime.launcher import KernelLauncher, LaunchConfig

FLOATS = PtrType(F32, "global")


def saxpy(name="saxpy"):
    b = IRBuilder(name)
    b.kernel.attrs["max_workgroup_size"] = 64
    x = b.param("X", FLOATS, noalias=True, readonly=True, align=16)
    y, a, n = b.param("Y", FLOATS), b.param("a", F32), b.param("N", I32)
    i = b.add(b.mul(b.block_id_x(), b.const_i32(64)), b.thread_id_x())
    with b.scf_if(b.cmp_lt(i, n)):
        b.global_store(y, i, b.fma(a, b.global_load(x, i, F32), b.global_load_f32(y, i)))
    b.ret()
    return b.kernel


def launcher(device, kernel=None):
    artifact = rocke.compile_kernel(kernel or saxpy(), arch=rocke.device(device).arch)
    return KernelLauncher.from_artifact(artifact, device=device)


def test_a_portable_kernel_runs_through_rockes_launcher(device):
    artifact = rocke.compile_kernel(saxpy(), arch=rocke.device(device).arch)
    kinds = {"X": "ptr<f32, global>", "Y": "ptr<f32, global>", "a": "f32", "N": "i32"}
    signature = [{"name": name, "type": kind, "size_bytes": 4} for name, kind in kinds.items()]
    launch = KernelLauncher(
        hsaco=artifact.hsaco, kernel_name=artifact.kernel_name, signature=signature, device=device
    )
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    values, config = (
        {"N": 100, "a": 2, "X": x, "Y": y},
        LaunchConfig(grid=(2, 1, 1), block=(64, 1, 1)),
    )
    assert launch(values, config=config).launches == 1
    launch.bind(values, config=config)()
    np.testing.assert_array_equal(y, 4 * x + 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"N": 2**32}, ValueError, "N is i32, which cannot hold 4294967296"),
        ({"N": 1.5}, TypeError, "N is i32, but was given 1.5"),
        ({"a": None}, TypeError, "a is f32, but was given None"),
        ({"Y": ...}, ValueError, "no value for Y"),
        ({"Y": 0}, rocke.KernelFault, "out-of-bounds"),
        ({"Y": 4096}, rocke.KernelFault, "out-of-bounds"),
    ],
)
def test_the_launcher_names_a_bad_argument(change, error, message):
    x = np.zeros(4, np.float32)
    values = {k: v for k, v in ({"X": x, "Y": x, "a": 1, "N": 4} | change).items() if v is not ...}
    with pytest.raises(error, match=message):
        launcher("emu:gfx942")(values, config=LaunchConfig())


def test_a_sanitizer_finding_gives_the_authors_line():
    lines, first = inspect.getsourcelines(saxpy)
    line = first + next(i for i, text in enumerate(lines) if "global_store" in text)
    x = np.zeros(4, np.float32)
    with pytest.raises(rocke.KernelFault, match=f"{__file__}:{line}\\)"):
        launcher("emu:gfx1201")({"X": x, "Y": x, "a": 1, "N": 5}, config=LaunchConfig())


def test_operators_mean_what_they_do_in_python(device):
    k = Lanes(rocke.device(device).arch)
    a, c = k.random.integers(-99, 99, k.threads), k.random.choice([-7, -4, 3, 8], k.threads)
    x, y = k.load(I32, a), k.load(I32, c)
    for name in (
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "and_",
        "or_",
        "xor",
        "lt",
        "ge",
        "eq",
        "ne",
    ):
        apply = getattr(operator, name)
        k.expect(name, apply(x, y), apply(a, c))
        k.expect(f"{name} by 8", apply(x, 8), apply(a, 8))
        k.expect(f"{name} of -50", apply(-50, y), apply(-50, c))
    k.expect("unary", abs(~x) - (-x >> 1 << 2), abs(~a) - (-a >> 1 << 2))
    real = k.b.convert(x, F32)
    k.expect("floats", np.float32(2) * abs(-real) / 4 - 0.25, abs(a) / 2 - 0.25)
    k.expect("conditions", ~(x < 0) & (y > 0) | False, (a >= 0) & (c > 0))
    k.check(device)


def test_rockes_helpers_give_their_values(device):
    k = Lanes(rocke.device(device).arch)
    b, lane = k.b, np.arange(k.threads)
    a = k.random.integers(-9, 9, (k.threads, 4)).astype(np.float32)
    pointer, _ = k.place(a)
    v = b.global_load_vN(pointer, k.thread * 4, F32, 4, temporal_hint=TemporalHint.STREAMING)
    k.expect("sum", b.vector_sum(b.vector_mul(v, b.vector_splat(2.0, 4))), 2 * a.sum(1))
    k.expect(
        "max", b.vector_reduce_max(b.vec_insert(v, 3, 1)), np.maximum(a[:, [0, 2, 3]].max(1), 3)
    )
    k.expect("concat", b.vec_concat(v, v[-1]), a[:, [0, 1, 2, 3, 3]])
    k.expect(
        "clamp", b.clamp_f32(b.rcp(v[0] + 0.5), -0.5, 0.5), np.clip(1 / (a[:, 0] + 0.5), -0.5, 0.5)
    )
    k.expect("shuffle", b.warp_shuffle_xor(v, k.threads // 2), a[lane ^ k.threads // 2])
    k.expect("bpermute", b.ds_bpermute(20, k.thread), 5)
    k.expect("votes", b.wave_any(k.thread == 3) * 2 + b.wave_all(k.thread != 3), 2)
    k.expect("unordered", b.fcmp("uno", v[0] / v[0], 1.0), a[:, 0] == 0)
    far = b.select(k.thread < 4, k.thread, 2**30)
    k.expect(
        "masked",
        b.masked_global_load(pointer, far, k.thread < 4, 7.0, F32),
        np.append(a[0], [7] * (k.threads - 4)),
    )
    tile = b.smem_alloc(F16, [k.threads, 6])
    b.smem_store_vN(tile, [k.thread, 0], b.vec_trunc_f32_to_f16(v), 4)
    b.sync()
    k.expect("LDS", b.smem_load_vN(tile, k.thread ^ 1, 2, dtype=F16, n=2), a[lane ^ 1, 2:])
    k.check(device)


def test_an_index_past_two_gibibytes_does_not_wrap():
    k = Lanes("gfx942")
    start = k.b.address(k.base, I64)
    at = k.b.element_ptr(k.base, k.load(I32, [2**30] * 64), F32)
    k.expect("bytes", k.b.address(at, I64) - start, 2**32)
    k.check("emu:gfx942")


def test_a_kernel_taken_early_is_the_whole_kernel():
    b = IRBuilder("early")
    kernel = b.kernel
    b.global_store(b.param("x", FLOATS), 0, 1.0)
    kernel.attrs["max_workgroup_size"] = 128
    assert "store float" in rocke.lower_kernel_to_llvm(kernel)
    assert kernel.block_size == 128


def test_optimize_kernel_works_in_place_and_counts():
    b = IRBuilder("k", capture_loc=False)
    i = b.thread_id_x()
    b.global_store(b.param("x", PtrType(I32, "global")), i, b.add(2, 3) * b.thread_id_x())
    b.block_id_y()
    stats = rocke.optimize_kernel(b.kernel)
    assert (stats.constants_folded, stats.common_subexpressions) == (1, 1)
    assert "const [5]" in rocke.print_ir(b.kernel)
    assert "block_id_y" not in rocke.print_ir(b.kernel)


def escape(b):
    with b.scf_for(0, 4, 1) as i:
        doubled = i * 2
    return doubled + 1


def loop(b, *yields):
    with b.scf_for_iter(0, 4, 1, [("sum", b.const_f32(0))]):
        for values in yields:
            b.scf_yield(*values)


def inside(flow, action):
    with flow as blocks:
        action(blocks)


def nest(b):
    with b.scf_if(True):
        nest(b)


MISTAKES = [
    (lambda b: b.thread_id_x() + b.const_f32(1), TypeError, r"add.*b is f32, but must be i32"),
    (lambda b: b.fadd(b.thread_id_x(), 1), TypeError, "a is i32, but must be float"),
    (lambda b: b.thread_id_x() * 0.5, TypeError, "0.5 is not an integer, so it cannot be i32"),
    (lambda b: b.thread_id_x() / 2, TypeError, "Use // for whole numbers"),
    (lambda b: b.thread_id_x() // 0, ZeroDivisionError, "i32 // 0"),
    (lambda b: b.const_i32(2**32), ValueError, "4294967296 does not fit in i32"),
    (lambda b: b.const_i64(2**70), ValueError, "does not fit in i64"),
    (lambda b: b.add("1", 2), TypeError, "a value of the kernel or a number, not '1'"),
    (lambda b: b.add(1), TypeError, "add.*missing a required argument: 'b'"),
    (lambda b: b.zext(1, "i64"), TypeError, "expected a type such as F32"),
    (lambda b: b.butterfly(1, 32), ValueError, "mask is 32, but must be from 1 to 31"),
    (lambda b: b.op("frobnicate"), ValueError, "unknown op 'frobnicate'"),
    (lambda b: bool(b.thread_id_x() < 4), TypeError, "cannot branch on it. Pass it to scf_if"),
    (lambda b: range(b.thread_id_x()), TypeError, "For a loop, use scf_for"),
    (escape, ValueError, "made inside a loop or branch is used after it"),
    (lambda b: b.add(IRBuilder("other").lane_id(), 1), ValueError, "value of another kernel"),
    (lambda b: loop(b), TypeError, r"must end with scf_yield of \(f32\), not \(\)"),
    (lambda b: loop(b, [b.lane_id()]), TypeError, r"scf_yield of \(f32\), not \(i32\)"),
    (lambda b: loop(b, [1.0], [2.0]), ValueError, "scf_yield has ended the block"),
    (lambda b: b.scf_yield(), ValueError, "none is open"),
    (lambda b: b.scf_for_iter(0, 4, 1, [0]).results, ValueError, "only after its last"),
    (lambda b: inside(b.scf_for(0, 4, 0), id), ValueError, "step must be positive, not 0"),
    (lambda b: inside(b.scf_if(b.lane_id()), id), TypeError, "a condition must be one i1"),
    (lambda b: inside(b.scf_if(True), lambda _: b.ret()), ValueError, "ret cannot leave a loop"),
    (lambda b: inside(b.scf_if(True), lambda _: b.kernel), ValueError, "inside a loop or branch"),
    (lambda b: inside(b.scf_if_else(True), lambda x: inside(x[1], id)), ValueError, "in order"),
    (nest, ValueError, "nested more than 64 deep"),
    (lambda b: (b.ret(), b.sync()), ValueError, "ret has ended the kernel"),
    (lambda b: b.swap_lanes(1, 2, 32), ValueError, "gfx942 has no op swap_lanes. It is on gfx950"),
    (
        lambda b: b.mma("mfma_f32_16x16x16_f16", *[b.zero_vec(F16, 8)] * 3),
        TypeError,
        "a is f16x8, but must be f16x4",
    ),
    (lambda b: b.mma("add", 1, 2, 3), ValueError, "not a matrix op"),
    (lambda b: b.param("v", VectorType(F32, 4)), TypeError, "parameter 'v' is f32x4"),
    (lambda b: b.param("flag", I1), TypeError, "a number of 8 bits or more"),
    (lambda b: b.param("n", I32, ge=1), ValueError, "cannot honour ge="),
    (lambda b: [b.param("n", I32) for _ in "12"], ValueError, 'two parameters named "n"'),
    (lambda b: b.kernel.attrs.update(colour=1), ValueError, "no kernel setting 'colour'"),
    (lambda b: b.kernel.attrs.update(max_workgroup_size=2048), ValueError, "from 1 to 1024"),
    (lambda b: b.global_load(b.lane_id(), 0, F32), TypeError, "expected a pointer, not i32"),
    (lambda b: b.global_load(b.param("p", FLOATS), b.const_f32(0)), TypeError, "an index is i32"),
    (lambda b: b.smem_load(b.smem_alloc(F32, [4, 4]), 1), TypeError, r"shape \(4, 4\), but 1"),
    (lambda b: b.smem_load(b.smem_alloc(F32, [4]), 4), IndexError, "index 4 is outside"),
    (
        lambda b: (b.smem_alloc(F32, [20000]), b.kernel),
        ValueError,
        "80000 bytes of LDS; gfx942 has 65536",
    ),
    (lambda b: b.zero_vec(F32, 257), ValueError, "1 to 256 elements"),
    (lambda b: b.zero_vec(F32, 4)[4], IndexError, "f32x4 has no element 4"),
    (lambda b: b.fence(scope="system"), ValueError, "cannot honour scope='system'"),
]


@pytest.mark.parametrize(
    ("mistake", "error", "message"), MISTAKES, ids=[row[2] for row in MISTAKES]
)
def test_a_mistake_is_refused_when_it_is_written(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(IRBuilder("k", arch="gfx942"))


def test_an_op_that_a_portable_kernels_target_lacks_is_refused_at_its_line():
    b = IRBuilder("k")
    line = inspect.currentframe().f_lineno + 1
    b.s_setprio(1)
    with pytest.raises(
        ValueError, match=f'{__file__}:{line}: kernel "k": sm_90a has no op set_pri'
    ):
        rocke.compile_kernel(b.kernel, arch="sm_90a")


def test_the_builder_and_its_types_are_also_names_of_the_package():
    for name in rocke.core.ir.__all__:
        assert getattr(rocke, name) is getattr(rocke.core.ir, name)


def test_modules_are_reached_from_a_plain_import():
    names = "quantize.preshuffle devices.Device runtime.launcher.LaunchConfig core.arch.ArchTarget"
    program = "import rocke\n" + "\n".join(f"rocke.{name}" for name in names.split())
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_artifact_is_pickled_and_a_kernel_copied():
    b = IRBuilder("early")
    kernel = b.kernel
    b.global_store(b.param("p", PtrType(I32, "global")), b.thread_id_x(), b.const_i32(2) + 2)
    twin = copy.deepcopy(kernel)
    assert rocke.print_ir(twin) == rocke.print_ir(kernel)
    rocke.optimize_kernel(twin)
    assert rocke.print_ir(twin) != rocke.print_ir(kernel)
    artifact = rocke.compile_kernel(kernel, arch="gfx942")
    again = pickle.loads(pickle.dumps(artifact))
    assert (again.hsaco, again.ir_text) == (artifact.hsaco, artifact.ir_text)

    out, signature = np.zeros(64, np.int32), [{"name": "p", "type": PtrType(I32, "global")}]
    KernelLauncher(
        hsaco=again.hsaco, kernel_name="early", signature=signature, device="emu:gfx942"
    )({"p": out}, config=LaunchConfig())
    assert (out == 4).all()


def test_a_constant_whose_size_would_be_misread_is_refused():
    x, large = IRBuilder("k").param("x", I32), 3_000_000_000
    for apply in (operator.lt, operator.ge, operator.floordiv, operator.mod):
        for operands in ((x, large), (large, x)):
            with pytest.raises(ValueError, match="takes as signed"):
                apply(*operands)
    with pytest.raises(ValueError, match="the shift is 32"):
        x << 32
    assert (x * large).type == I32


def test_the_arch_table_takes_the_engines_spellings():
    assert list(known_arches()) == rocke._native.known_arches()
    target = ArchTarget.from_gfx(" GFX942:sramecc+:xnack-")
    assert (target.wave_size, target.lds_capacity_bytes) == (64, 65536)
    assert ArchTarget.from_gfx("MI300X") == target
    with pytest.raises(ValueError, match="unknown target 'gfx9420'"):
        ArchTarget.from_gfx("gfx9420")
