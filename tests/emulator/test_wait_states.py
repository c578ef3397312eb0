"""After each MFMA, the emulator asks for just the wait states that LLVM inserts."""

import re

import numpy as np
import pytest

import rocke
from emulator.building import clang_assembly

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
