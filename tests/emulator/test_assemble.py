"""rocke.assemble."""

import numpy as np
import pytest

import rocke
from emulator.building import TARGETS, TritonKernel, kernel_text, section


def test_nothing_is_added_to_what_was_written():
    binary = rocke.assemble(kernel_text("v_exp_f32 v1, v0\nv_mov_b32 v2, v1", "gfx942"), "MI300X")
    assert np.array([0x7E024100, 0x7E040301, 0xBF810000], "<u4").tobytes() in binary


@pytest.mark.parametrize("arch", TARGETS)
def test_tritons_assembly_gives_tritons_code(arch):
    pytest.importorskip("triton")
    from emulator import triton_kernels

    halves = np.zeros(1, np.float16)
    args = [halves, halves, halves, np.zeros(1, np.float32), np.int32(100), np.float32(1)]
    kernel = TritonKernel(triton_kernels.causal_attention, arch, args, {"BLOCK": 32, "D": 32})
    ours = rocke.assemble(kernel.assembly, arch)
    words = [np.frombuffer(section(binary, b".text"), "<u4") for binary in (ours, kernel.binary)]
    # LLVM versions differ in the top bit of a source field that the instruction does not use.
    assert not ((words[0] ^ words[1]) & ~np.uint32(1 << 25 | 1 << 16)).any()
    # Bytes 16 to 23 of a descriptor say where the linker put the code.
    assert section(ours, b".rodata")[24:] == section(kernel.binary, b".rodata")[24:]


@pytest.mark.parametrize(
    ("text", "arch", "error", "words"),
    [
        ("s_nop 0\nv_frobnicate v0", "gfx942", rocke.CompileError, "line 2: invalid instruction"),
        ("s_wait_dscnt 0", "gfx942", rocke.CompileError, "not supported on this GPU"),
        ("s_branch nowhere", "gfx1201", rocke.CompileError, "nowhere"),
        ('.amdgcn_target "amdgcn-amd-amdhsa--gfx950"', "gfx942", rocke.CompileError, "for gfx950"),
        ("s_branch .Lnowhere", "gfx942", rocke.CompileError, "nowhere"),
        (".byte 1\n.p2align 8", "gfx942", rocke.CompileError, "middle of a word"),
        ("s_nop 0", "sm_90a", ValueError, "not an AMD GPU"),
        ("s_nop 0", "gfx9420", ValueError, "not an AMD GPU"),
        (b"s_nop 0", "gfx942", TypeError, "must be a str"),
    ],
)
def test_bad_input_is_explained(text, arch, error, words):
    with pytest.raises(error, match=words):
        rocke.assemble(text, arch)


PAST_A_LIMIT = {
    "s_nop 0\nv_mov_b32 v0, " + '"' * 5 + "v1": "line 2: this string or comment has no end",
    "s_nop 0 /* one\ns_nop 0": "line 1: this string or comment has no end",
    "s_nop 0\n.rept 1 << 30\ns_nop 0\n.endr": "line 2: the counts of .rept and .fill add up",
    ".rept 9\n.fill 1000000, 1, 0\n.endr": "add up to more than 4194304",
    ".REPT 1 << 30\ns_nop 0\n.endr": "line 1: the counts of .rept and .fill add up",
    '.InClude "/dev/null"': 'line 1: cannot read "/dev/null"',
    ".ds.l 1 << 40": "line 1: .ds.l is not supported: use .fill",
    ".DCB 1 << 40, 1": "line 1: .DCB is not supported",
    ".p2align 31": "take over 256 MiB",
    ".space 1 << 62\n.space 1 << 62": "take over 256 MiB",
    ".data\n.org 1 << 29": "take over 256 MiB",
    '.include "/dev/null"': 'line 1: cannot read "/dev/null"',
    '.incbin "."': "cannot read",
    ".macro m\nm\nm\nm\n.endm\nm": "(?s)nested more than 20.*many more errors",
}


@pytest.mark.parametrize("text", PAST_A_LIMIT)
def test_what_would_never_end_or_not_fit_in_memory_is_refused(text):
    with pytest.raises(rocke.CompileError, match=PAST_A_LIMIT[text]):
        rocke.assemble(text, "gfx942")


def test_repeats_and_included_files_are_expanded(tmp_path):
    inner, word = tmp_path / "inner.s", tmp_path / "word"
    inner.write_text(".rept n - 1 ; a comment\n.rep 2\ns_nop n\n.endr\n.endr\n")
    word.write_bytes(b"skip\x07\x00\x80\xbf")
    body = f'.set n, 3\n.include "{inner}"\n.FILL n - 1, 4, 0xbf800001\n.IncBin "{word}", 4'
    expected = np.array([3, 3, 3, 3, 1, 1, 7, 0x10000], "<u4") | np.uint32(0xBF800000)
    assert expected.tobytes() in rocke.assemble(kernel_text(body, "gfx942"), "gfx942")
    inner.write_text(f'.include "{inner}"\n')
    with pytest.raises(rocke.CompileError, match="at most 1024 files"):
        rocke.assemble(inner.read_text(), "gfx942")
