"""Models a few lines of assembly."""

import numpy as np

import rocke
from emulator.building import kernel_text, wave_size

MFMA = {"gfx942": "v_mfma_f32_16x16x16_f16", "gfx950": "v_mfma_f32_16x16x32_f16"}
BRANCH = 40  # what a loop of `looped` adds to an iteration on CDNA: two scalar steps and the jump


ADD = "v_add_f32 v20, v21, v22\n"


def advance(count):
    """Moves the pointer in s[4:5] on by a count of bytes, given as a number or a register."""
    return f"s_add_u32 s4, s4, {count}\ns_addc_u32 s5, s5, 0\n"


def mfmas(count, arch="gfx942"):
    """Of 16 cycles each, in eight independent chains."""
    a, b = ("v[2:3]", "v[6:7]") if arch == "gfx942" else ("v[2:5]", "v[6:9]")
    sums = [f"a[{4 * (i % 8)}:{4 * (i % 8) + 3}]" for i in range(count)]
    return "".join(f"{MFMA[arch]} {c}, {a}, {b}, {c}\n" for c in sums)


def looped(body, iterations=24, label="again", counter="s20"):
    return f"""
s_mov_b32 {counter}, {iterations}
{label}:
{body}
s_sub_u32 {counter}, {counter}, 1
s_cmp_lg_u32 {counter}, 0
s_cbranch_scc1 {label}
"""


def launcher(body, arch="gfx942", waves=1, grid=1, lds=0, data=None, **options):
    """`body` finds its thread in v0, its workgroup in s2, and the address of `data` in s[4:5]."""
    binary = rocke.assemble(kernel_text(body, arch, lds=lds), arch)
    kernel = rocke.open_emulator(arch, sanitize=False, **options).load(binary)["k"]
    data = np.zeros(4096, np.uint32) if data is None else data
    return lambda: kernel.launch(grid=grid, block=waves * wave_size(arch), args=[data])


def model(body, arch="gfx942", **launch):
    (profile,) = rocke.profile(launcher(body, arch, **launch), partial=True)
    return profile


def steady(body, arch="gfx942", before="", **launch):
    return model(before + looped(body), arch, **launch).loop
