"""The hazards that AMD's own kernels have are warnings, and no others are."""

import warnings

import numpy as np
import pytest

import rocke
from emulator.building import kernel_text, run
from emulator.test_instructions import buffer_of
from emulator.test_warnings import repeated
from rocke import _native
from scan_hazards import scan, table

PAIRS = table()
SHARED, MASK = 40, "s[20:21]"  # the registers that a pair has in common
DPP = "row_shr:1 row_mask:0xf bank_mask:0xf"

# The registers of the result, and of A and B.
MATRIX = {
    "16x16x16": (4, 2),
    "16x16x32_bf16": (4, 4),
    "16x16x32": (4, 2),
    "16x16x128": (4, 8),
    "32x32x8": (16, 2),
    "32x32x16": (16, 4),
    "32x32x64": (16, 8),
}
FORMS = {
    "s_add": "m0, 0, 0",
    "s_mov": "m0, 0",
    "buffer_load": "v1, s[12:15], 0 offen lds",
    "global_load_lds": "v1, s[4:5]",
    "buffer_store_dwordx4": "v[8:11], v1, s[12:15], s20 offen",
    "buffer_store": "v8, v1, s[12:15], s20 offen",
    "v_readlane": "s20, v1, 0",
    "v_writelane": "v{d}, s20, 0",
    "v_add_co": f"v{{d}}, {MASK}, v{{a}}, v{{b}}",
    "v_addc_co": f"v{{d}}, s[22:23], v{{a}}, v{{b}}, {MASK}",
    "v_cmp_le_u64": f"{MASK}, {{a2}}, {{b2}}",
    "v_cmp": f"{MASK}, v{{a}}, v{{b}}",
    "v_cndmask": f"v{{d}}, v{{a}}, v{{b}}, {MASK}",
    "v_accvgpr_read": "v{d}, a0",
    "v_cvt_pk_f32_fp8_sdwa": "{d2}, v{a} src0_sel:WORD_1",
    "v_mov_b64": "{d2}, {a2}",
    "v_mov": "v{d}, v{a}",
    "v_cvt_f32": "v{d}, v{a}",
    "v_permlane": "v{d}, v{a}",
    "v_max3": "v{d}, v{a}, v{b}, v{b}",
    "v_fma_": "v{d}, v{a}, v{b}, v{b}",
    "v_pk_fma": "{d2}, {a2}, {b2}, {b2}",
    "v_pk_mul": "{d2}, {a2}, {b2}",
    "v_": "v{d}, v{a}, v{b}",
}


def registers(first, count):
    return f"v[{first}:{first + count - 1}]"


def spell(name, d=64, a=8, b=24, c=80):
    """The instruction with its result from register d on, and its sources from a, b and c."""
    if "smfmac" in name:
        return f"{name} {registers(d, 4)}, {registers(a, 4)}, {registers(b, 8)}, v1"
    if "mfma" in name:
        sums, inputs = next(MATRIX[shape] for shape in MATRIX if shape in name)
        operands = map(registers, (d, a, b, c), (sums, inputs, inputs, sums))
        return f"{name} {', '.join(operands)}" + ", v1, v1" * ("scale" in name)
    form = next(FORMS[start] for start in FORMS if name.startswith(start))
    pairs = {"d2": registers(d, 2), "a2": registers(a, 2), "b2": registers(b, 2)}
    return f"{name} {form.format(d=d, a=a, b=b, **pairs)} {DPP * name.endswith('_dpp')}"


def pair(rule, first, second, wait_states):
    operand = {"DppOperand": "b", "Accumulator": "c", "OverwrittenResult": "d"}.get(rule, "a")
    later = spell(second, **{operand: SHARED})
    if rule == "ScalarResult":
        later = spell(second).replace("v_mov_b32 v64, v8", "v_mov_b32 v64, s20")
    return "\n".join([spell(first, d=SHARED), *["s_nop 0"] * wait_states, later, "s_nop 15\n" * 2])


def launch(body, arch, **options):
    start = f"{buffer_of(arch, 0)}\nv_mov_b32 v1, 0\ns_nop 4\n"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(start + body, arch, np.zeros(4, np.int32), lds=1024, **{"strict": False, **options})
    return [each.message for each in caught]


def assert_fault(body, arch, wait_states, **options):
    with pytest.raises(rocke.KernelFault, match=f"(?s)^hazard.* after {wait_states} of the"):
        launch(body, arch, **options)


@pytest.mark.parametrize("shipped", sorted(PAIRS), ids="-".join)
def test_a_shipped_pair_is_a_warning_unless_it_is_closer_or_the_emulator_is_strict(shipped):
    (arch, *instructions), fewest = shipped, PAIRS[shipped]
    (found,) = launch(pair(*instructions, fewest), arch)
    assert (found.kind, found.count) == ("hazard", 1)
    assert f"AMD's own kernels for {arch} do the same" in str(found)
    assert_fault(pair(*instructions, fewest), arch, fewest, strict=True)
    if fewest > 0:
        assert_fault(pair(*instructions, fewest - 1), arch, fewest - 1)


@pytest.mark.parametrize(
    ("arch", "rule", "first", "second", "wait_states"),
    [
        ("gfx90a", "M0", "s_add_u32", "buffer_load_dword", 0),
        ("gfx942", "M0", "s_add_u32", "global_load_lds_dword", 0),
        ("gfx942", "ScalarResult", "v_cmp_ne_u32", "v_cndmask_b32", 1),
        ("gfx942", "ScalarResult", "v_cmp_eq_u32", "v_addc_co_u32", 1),
        ("gfx950", "ScalarAddress", "v_readlane_b32", "buffer_store_dword", 4),
        ("gfx942", "Shuffled", "v_mul_f32", "v_mul_f32_dpp", 1),
        ("gfx942", "DppOperand", "v_add_f32", "v_mul_f32_dpp", 1),
        ("gfx942", "MatrixOperand", "v_mul_f32", "v_mfma_f32_16x16x16_bf16", 1),
        ("gfx942", "MatrixResult", "v_mfma_f32_16x16x16_f16", "v_max3_f32", 6),
        ("gfx950", "MatrixResult", "v_mfma_f32_16x16x16_bf16", "v_add_f32", 7),
        ("gfx950", "MatrixResult", "v_mfma_f32_16x16x16_bf16", "v_mov_b32", 7),
        ("gfx950", "OverwrittenResult", "v_mfma_f32_16x16x16_bf16", "v_max3_f32", 7),
        ("gfx950", "Accumulator", "v_mfma_f32_32x32x8_bf16", "v_mfma_f32_32x32x16_f16", 8),
    ],
)
def test_another_target_instruction_or_operand_is_a_fault(arch, rule, first, second, wait_states):
    assert_fault(pair(rule, first, second, wait_states), arch, wait_states)


M0 = pair("M0", "s_add_u32", "buffer_load_dword", 0)
MASKED = pair("ScalarResult", "v_cmp_u_f32", "v_cndmask_b32", 1)


@pytest.mark.parametrize("options", [{}, {"warn": "all"}, {"warn": "hazard", "strict": True}])
def test_each_rule_is_given_once_with_its_count(options):
    other = pair("M0", "s_mov_b32", "buffer_load_dword", 0)
    found = launch(repeated(M0 + MASKED + other + M0, 5), "gfx942", grid=2, **options)
    assert [each.count for each in found] == [30, 10]
    assert str(found[0]).endswith("30 times in this launch, here or at other places")


def test_the_tests_are_strict_through_the_environment(monkeypatch):
    assert_fault(M0, "gfx942", 0, strict=None)
    monkeypatch.delenv("ROCKE_STRICT")
    assert len(launch(M0, "gfx942", strict=None)) == 1
    monkeypatch.setenv("ROCKE_STRICT", "yes")
    with pytest.raises(ValueError, match='ROCKE_STRICT is "yes"; it takes 0 or 1'):
        rocke.open_emulator("gfx942")


def test_a_device_that_the_tests_name_is_strict():
    binary = rocke.assemble(kernel_text(MASKED, "gfx942", 0), "gfx942")
    with pytest.raises(rocke.KernelFault, match="hazard"):
        rocke.device("emu:gfx942").load(binary)["k"].launch(grid=1, block=64)


def test_the_scan_follows_branches_and_not_the_order_of_the_text(tmp_path):
    body = """again:
        v_cndmask_b32 v3, v1, v2, s[20:21]
        v_cmp_eq_u32 s[22:23], v1, v2
        s_branch over
        v_cndmask_b32 v3, v1, v2, s[22:23]
        over:
        v_cmp_lt_f32 s[20:21], v1, v2
        s_cbranch_scc0 again"""
    file = tmp_path / "loop.co"
    file.write_bytes(rocke.assemble(kernel_text(body, "gfx942"), "gfx942"))
    found = "gfx942", "ScalarResult", "v_cmp_lt_f32", "v_cndmask_b32"
    assert scan([file]) == ({found: 1}, {found: {file}})
    assert not _native.scan_hazards(rocke.assemble(kernel_text("", "gfx942"), "gfx942"))
