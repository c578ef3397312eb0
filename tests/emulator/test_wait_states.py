"""The emulator asks for just the wait states that LLVM inserts."""

import re

import numpy as np
import pytest

import rocke
from emulator import test_clang
from emulator.building import clang_assembly, kernel_text, run

# clang's name for the instruction, the type of A and B, and the type of C.
COMMON = [
    ("f32_32x32x2f32", "float", "V<float, 16>"),
    ("f32_16x16x4f32", "float", "V<float, 4>"),
    ("f32_32x32x1f32", "float", "V<float, 32>"),
    ("f32_4x4x1f32", "float", "V<float, 4>"),
    ("f32_4x4x4f16", "V<_Float16, 4>", "V<float, 4>"),
    ("f32_16x16x4f16", "V<_Float16, 4>", "V<float, 16>"),
    ("f32_16x16x16f16", "V<_Float16, 4>", "V<float, 4>"),
    ("f32_32x32x8bf16_1k", "V<short, 4>", "V<float, 16>"),
    ("f64_16x16x4f64", "double", "V<double, 4>"),
    ("f64_4x4x4f64", "double", "double"),
]
EIGHT_BIT = [
    ("i32_16x16x32_i8", "long", "V<int, 4>"),
    ("f32_32x32x16_fp8_bf8", "long", "V<float, 16>"),
]
FORMS = {
    "gfx90a": COMMON,
    "gfx942": [
        *COMMON,
        *EIGHT_BIT,
        ("f32_16x16x8_xf32", "V<float, 2>", "V<float, 4>"),
        ("f32_32x32x4_xf32", "V<float, 2>", "V<float, 16>"),
    ],
    "gfx950": [
        *COMMON,
        *EIGHT_BIT,
        ("f32_16x16x32_f16", "V<_Float16, 8>", "V<float, 4>"),
        ("f32_32x32x16_bf16", "V<__bf16, 8>", "V<float, 16>"),
        ("i32_16x16x64_i8", "V<int, 4>", "V<int, 4>"),
        ("i32_32x32x32_i8", "V<int, 4>", "V<int, 16>"),
        *(
            (f"scale_f32_{shape}_f8f6f4 {a}, {b}, 0, t, 0, t", "V<int, 8>", f"V<float, {count}>")
            for shape, count in (("16x16x128", 4), ("32x32x64", 16))
            for a, b in ((0, 1), (0, 4), (2, 3), (4, 4))
        ),
    ],
}
USES = {
    "store": "d",
    "arithmetic": "d + d",
    "operand": "MFMA(*(const A*)&d, a[t], C{})",
}


def kernel(name, form, use):
    builtin, a, c = form
    builtin, _, rest = builtin.partition(" ")
    return f"""
#undef MFMA
#define MFMA(x, y, z) __builtin_amdgcn_mfma_{builtin}(x, y, z, {rest or "0, 0, 0"})
extern "C" __attribute__((global)) void {name}(const {a}* a, {c}* c) {{
  using A = {a};
  using C = {c};
  const int t = __builtin_amdgcn_workitem_id_x();
  const C d[2] = {{MFMA(a[t], a[t + 64], C{{}})}};
  c[t] = {re.sub(r"(?<!&)d", "d[0]", use)};
}}"""


@pytest.mark.parametrize("arch", FORMS)
def test_one_wait_state_fewer_than_llvms_is_a_hazard(arch, tmp_path):
    cases = {f"{use}{i}": (form, use) for i, form in enumerate(FORMS[arch]) for use in USES}
    source = tmp_path / "atoms.hip"
    source.write_text(
        "template <class T, int N> using V = T __attribute__((ext_vector_type(N)));"
        + "".join(kernel(name, form, USES[use]) for name, (form, use) in cases.items())
    )
    assembly = clang_assembly(source, arch, "-fno-strict-aliasing")

    def shorten(found):
        count = int(found[2])
        return found[1] + (f"s_nop {count - 1}" if count else "") + found[3]

    hasty = re.sub(r"(?s)(\sv_mfma(?:(?!s_endpgm).)*?)s_nop (\d+)(.*?s_endpgm)", shorten, assembly)
    device = rocke.open_emulator(arch)
    whole, damaged = (device.load(rocke.assemble(text, arch)) for text in (assembly, hasty))
    launch = {"grid": 1, "block": 64, "args": [np.zeros(4096, np.int32) for _ in range(2)]}
    missed = []
    for name, case in cases.items():
        whole[name].launch(**launch)
        try:
            damaged[name].launch(**launch)
            missed.append(case)
        except rocke.KernelFault as fault:
            assert fault.kind == "hazard"
    assert not missed


@pytest.mark.parametrize(
    ("arch", "second", "needed"),
    [
        ("gfx950", "16x16x32_f16 v[0:3], v[4:7], v[4:7]", 5),
        ("gfx942", "16x16x16_bf16 v[0:3], v[4:5], v[4:5]", 5),
        ("gfx950", "16x16x16_f16 v[0:3], v[4:5], v[4:5]", 0),
    ],
)
def test_a_sum_is_forwarded_only_to_the_same_product(arch, second, needed):
    def pair(states):
        lines = [f"v_mov_b32 v{i}, 0" for i in range(8)] + ["s_nop 3"]
        lines += ["v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[4:5], v[0:3]", *["s_nop 0"] * states]
        run("\n".join([*lines, f"v_mfma_f32_{second}, v[0:3]"]), arch)

    pair(needed)
    if needed:
        with pytest.raises(rocke.KernelFault, match=f"after {needed - 1} of the {needed} wait"):
            pair(needed - 1)


def run_on_rdna3(body, arch="gfx1100", user_sgprs=15):
    """The workgroup's index along x is the sixteenth SGPR."""
    count = f".amdhsa_user_sgpr_count {user_sgprs}\n.end_amdhsa_kernel"
    text = kernel_text("\n".join(body), arch, 0).replace(".end_amdhsa_kernel", count)
    rocke.open_emulator(arch).load(rocke.assemble(text, arch))["k"].launch(grid=1, block=32)


@pytest.mark.parametrize(
    ("between", "safe"),
    [
        ([], False),
        (["v_mov_b32 v3, 0"] * 5 + ["s_nop 7"], False),
        (["v_mov_b32 v3, 0"] * 6, True),
        (["v_rcp_f32 v3, v0"], False),
        (["v_rcp_f32 v3, v0"] * 2, True),
        (["s_waitcnt_depctr 0xfff"], True),
        (["s_waitcnt_depctr 0xfffe"], False),
        (["ds_swizzle_b32 v3, v0"], True),
    ],
)
def test_gfx1100_does_not_wait_for_a_transcendental_result(between, safe):
    body = ["v_exp_f32 v1, v0", *between, "v_add_f32 v2, v1, v1"]
    run_on_rdna3(body, "gfx1151")
    if safe:
        return run_on_rdna3(body)
    with pytest.raises(rocke.KernelFault, match="transcendental result too soon") as fault:
        run_on_rdna3(body)
    assert fault.value.kind == "hazard"


def test_clangs_code_for_gfx1100_gets_no_finding():
    launch, rng = test_clang.Build("gfx1100", "-O2"), np.random.default_rng(0)
    test_clang.test_transcendentals(launch, rng)
    test_clang.test_attention(launch, rng)


@pytest.mark.parametrize("user_sgprs", [2, 14])
def test_gfx1100_must_fill_sixteen_sgprs(user_sgprs):
    run_on_rdna3([], "gfx1151", user_sgprs)
    with pytest.raises(rocke.KernelFault, match=f"with {user_sgprs + 1} user and system SGPRs"):
        run_on_rdna3([], "gfx1100", user_sgprs)
