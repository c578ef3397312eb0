"""No modifier is dropped: each such bit of a vector encoding changes a result or is refused."""

import os
import re
import warnings

import numpy as np
import pytest

import rocke
from emulator.building import TARGETS, is_cdna, kernel_text, wait_for_all, wave_size

# By their names in VOP3. Packed and matrix instructions keep their own modifiers in the same bits.
VOP3 = {"abs0": 8, "abs1": 9, "abs2": 10, "sel0": 11, "sel1": 12, "sel2": 13, "sel3": 14}
VOP3 |= {"clamp": 15, "omod0": 59, "omod1": 60, "neg0": 61, "neg1": 62, "neg2": 63}
DPP = {"neg0": 52, "abs0": 53, "neg1": 54, "abs1": 55, "bank": 56, "row": 60, "lane": 40}
SDWA = {"dst": 42, "clamp": 45, "omod0": 46, "omod1": 47, "field0": 50, "neg0": 52, "abs0": 53}
SDWA |= {"field1": 58, "neg1": 60, "abs1": 61}

# Where the arithmetic itself hides the change, as "mnemonic bit".
WITHOUT_EFFECT = re.compile(
    "|".join(
        [
            r"v_nop.*",
            r"v_cmpx?_(f|t|tru|o|u)_.*",
            r"v_(cmp|fract|trig_preop).* clamp",
            r"v_(frexp_exp|div_fixup|trig_preop|cos).* (abs|neg)0",  # the sign is not read
            r"v_cvt_scalef32.* (abs|neg)[12]",  # nor is a scale's
            r"v_cmpx?_class_f16\w* (abs|neg)1",  # nor the top bit of the classes
            r"v_div_scale.* neg[12]",
            r"v_(.*_co|div_scale|mad_[iu]64)_.* abs0",  # the carry's register is even
            r"v_(pk|dot|wmma)\w+ sel3",  # op_sel_hi of a source that is absent, or has no halves
            r"v_(pk_mov|dot[48]|wmma)\w+ omod[01]",  # likewise
            r"v_bitop3_b16 sel[012]",  # its truth table is zero
            r"v_permlane\w+ sel[01]",  # fi and bound_ctrl, where every lane is active
            r"v_smfmac\w+ (abs|sel)\d",  # cbsz and abid, beyond the sets of positions
        ]
    )
)
REFUSED = 0x5EED5EED
FIRST, RESULT, END = 32, 96, 128  # registers: the sources are 16 apart


def long_forms(arch):
    """For each opcode, forms with each count of sources, of which at most a few are valid."""
    prefixes = (
        range(0xD000, 0xD400) if is_cdna(arch) else [*range(0xD400, 0xD800), *range(0xCC00, 0xCC80)]
    )
    a, b, c = (256 + FIRST + 16 * i for i in range(3))
    mask, both_halves = 20, 3 << 59 | 1 << 14
    for prefix in prefixes:
        packed = prefix in range(0xD380, 0xD3C0 if is_cdna(arch) else 0) or prefix >> 8 == 0xCC
        sources = [(a, b, c), (a, b, mask), (a, b, 0), (a, 0, 0), (mask, 0, 0)]
        forms = [prefix << 16 | (x | y << 9 | z << 18) << 32 | RESULT for x, y, z in sources]
        # RDNA's v_cmpx names EXEC as its result.
        yield [form | both_halves * packed for form in forms] + [forms[2] - RESULT + 126]


def extended_forms(code, extension):
    """The opcodes of one and two sources, with a second word that the first source's code marks."""
    word = (extension | FIRST) << 32 | RESULT << 17 | code
    return [[word | opcode << 25 | (FIRST + 16) << 9] for opcode in range(62)] + [
        [word & ~(7 << 56 if code == 0xF9 else 0) | 63 << 25 | opcode << 9] for opcode in range(128)
    ]


def encodings(arch, kind):
    """Forms of each opcode, and the bits to flip in them."""
    if kind == "dpp":
        return extended_forms(0xFA, 0xFF00E400), DPP  # every lane reads itself
    if kind == "sdwa":
        return extended_forms(0xF9, 0x06060600), SDWA  # every field is the whole register
    return list(long_forms(arch)), VOP3


def operands(arch, rng):
    """Sets of registers, which between them tell any two operations apart."""
    shape = (END - FIRST, wave_size(arch))
    pool = np.uint32([0, 1, 2, 0x3C00, 0xBC00, 0x3F80, 0xBF80, 0x7E00, 0x7FFF, 0x8000, 0xFFFF])
    return [
        rng.normal(0, 2, shape).astype(np.float32).view(np.uint32),
        rng.normal(0, 2, (*shape, 2)).astype(np.float16).view(np.uint32)[..., 0],
        rng.integers(0, 2**32, shape, np.uint32),
        rng.integers(0, 2**32, shape, np.uint32) & 0xB7B7B7B7 | 0x20202020,
        rng.choice(pool, shape) << 16 | rng.choice(pool, shape),
        rng.choice(pool[[0, 3, 4, 5, 6]], shape) * 0x10001,
        rng.choice(np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x77777777]), shape),
    ]


def digests(arch, instructions, register_sets):
    """For each set and instruction, each lane's hash of all that the instruction may write."""
    lanes = wave_size(arch)
    group = "ttmp9" if arch.startswith("gfx12") else "s2"
    table = "\n".join(f".quad {bits}\ns_nop 0\ns_setpc_b64 s[44:45]" for bits in instructions)
    loads = "\n".join(
        f"global_load_dwordx4 v[{reg}:{reg + 3}], v1, s[4:5] offset:{4 * (reg - FIRST)}"
        for reg in range(FIRST, END, 4)
    )
    written = [f"v{reg}" for reg in range(RESULT, END)] + ["s0", "s1", "s96", "s97", "s50", "s51"]
    hashes = "\n".join(f"v_alignbit_b32 v2, v2, v2, 7\nv_xad_u32 v2, v2, 5, {r}" for r in written)
    body = f"""
        v_mul_u32_u24 v1, {4 * (END - FIRST)}, v0
        {loads}
        s_load_dwordx2 s[10:11], s[8:9], 0
        {wait_for_all(arch)}
        s_setreg_b32 hwreg(HW_REG_MODE, 0, 10), s10
        s_mov_b64 s[40:41], s[6:7]
        s_mov_b32 s42, {group}
        s_mov_b64 s[0:1], 0
        s_mov_b32 s20, s11
        s_mov_b32 vcc_lo, s11
        s_mov_b32 s21, 0x12345678
        s_getpc_b64 s[46:47]
        here:
        s_lshl4_add_u32 s43, s42, table - here
        s_add_u32 s46, s46, s43
        s_addc_u32 s47, s47, 0
        s_swappc_b64 s[44:45], s[46:47]
        s_mov_b64 s[50:51], exec
        s_mov_b64 exec, {-1 if lanes == 64 else "0xffffffff"}
        v_mov_b32 v2, 0
        {hashes}
        v_mad_u32_u24 v1, s42, {lanes}, v0
        v_lshlrev_b32 v1, 2, v1
        global_store_dword v1, v2, s[40:41]
        s_endpgm
        table:
        {table}"""
    binary = rocke.assemble(kernel_text(body, arch, pointers=3), arch)
    kernel = rocke.open_emulator(arch, sanitize=False, warn="all", threads=1).load(binary)["k"]
    out = np.full((len(register_sets), len(instructions), lanes), REFUSED, np.uint32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rocke.KernelWarning)
        for i, registers in enumerate(register_sets):
            # omod needs subnormals flushed, and some instructions need them kept.
            scalars = np.uint32(
                [0 if i < 2 else 0xF0, 0x40404400 | 0x80008000 * (i % 2 == 0 and i > 0)]
            )
            kernel.launch(len(instructions), lanes, [registers.T.copy(), out[i], scalars])
    return out.swapaxes(0, 1)


def mnemonic(arch, bits):
    binary = rocke.assemble(kernel_text(f".quad {bits}", arch, pointers=0), arch)
    return next(name for name in rocke.analyze_hsaco(binary).isa.mnemonics if name[0] == "v")


@pytest.mark.parametrize(
    ("arch", "kind"),
    [
        *((arch, "vop3") for arch in TARGETS),
        ("gfx950", "sdwa"),
        ("gfx950", "dpp"),
        ("gfx1201", "dpp"),
    ],
)
def test_each_modifier_changes_a_result_or_is_refused(arch, kind):
    rng = np.random.default_rng(int(os.environ.get("ROCKE_TEST_SEED", "0")))
    sets = operands(arch, np.random.default_rng(0))
    opcodes, fields = encodings(arch, kind)
    opcodes = rng.permutation(np.array(opcodes, np.uint64))[
        : int(os.environ.get("ROCKE_TEST_OPCODES", "200"))
    ]
    runs = (digests(arch, opcodes.ravel(), sets[2:3]) != REFUSED).any((1, 2)).reshape(opcodes.shape)
    plain = [int(forms[ran][0]) for forms, ran in zip(opcodes, runs) if ran.any()]
    assert len(plain) > len(opcodes) / 4

    flips = [0, *(1 << bit for bit in fields.values())]
    found = digests(arch, [bits ^ flip for bits in plain for flip in flips], sets)
    found = found.reshape(len(plain), len(flips), -1)
    dropped = []
    for bits, (first, *flipped) in zip(plain, found):
        if same := [name for name, other in zip(fields, flipped) if (other == first).all()]:
            name = mnemonic(arch, bits)
            dropped += [f"{name} {bit}" for bit in same]
    assert [each for each in dropped if not WITHOUT_EFFECT.fullmatch(each)] == []
