"""A pipelined MFMA GEMM, c = a b', written instruction by instruction for gfx942 and gfx950.

Four waves share a 128x128 tile, with their sums in AGPRs. The loop has three stages: global memory
to registers, from there through LDS to the lanes that need them, and the products. The passes
overlap them, count every wait and pick the registers. M and N are multiples of 128, and K of 32.

    python examples/machine/gemm.py [gfx942]
"""

import sys
from itertools import product

import numpy as np

import rocke
from rocke.machine import Builder, Kernel, Register

TILE, DEPTH = 128, 32
PITCH = 2 * DEPTH  # bytes of a row in LDS
HALF = TILE * PITCH  # one operand's tile; a stage is two of them


def rows_from(k: Builder, pointer: Register, first: Register, pitch: Register) -> Register:
    """A buffer descriptor of one tile's rows."""
    descriptor, skipped = k.sgpr(4, "descriptor"), k.sgpr(2, "skipped")
    k.s_mul_i32(skipped[0], first, pitch)
    k.s_mul_hi_u32(skipped[1], first, pitch)
    k.s_add_u32(descriptor[0], pointer[0], skipped[0])
    k.s_addc_u32(descriptor[1], pointer[1], skipped[1])
    k.s_mul_i32(descriptor[2], pitch, TILE)
    k.s_mov_b32(descriptor[3], 0x27000)
    return descriptor


def bits(k: Builder, word: Register, first: int, count: int) -> Register:
    field = k.vgpr()
    k.v_bfe_u32(field, word, first, count)
    return field


def multiply_add(k: Builder, x: Register, scale: int | Register, y: Register) -> Register:
    factor, result = k.sgpr(), k.vgpr()
    k.copy(factor, scale)
    k.v_mad_u32_u24(result, x, factor, y)
    return result


def scaled(k: Builder, x: Register, scale: int) -> Register:
    result = k.vgpr()
    k.v_mul_u32_u24(result, scale, x)
    return result


def in_tile(k: Builder, row: Register, chunk: Register) -> Register:
    """Where 16 bytes of a row lie in LDS. The row flips the chunk, so that no banks conflict."""
    flipped = bits(k, row, 1, 2)
    k.v_xor_b32(flipped, flipped, chunk)
    return multiply_add(k, row, PITCH, scaled(k, flipped, 16))


def build(arch: str) -> Kernel:
    k = Builder("gemm", arch, block_size=256)
    a, b, c = (k.param(name) for name in "abc")
    n, depth = k.param("n", "i32"), k.param("k", "i32")
    tiles = k.lds("tiles", 4 * HALF)

    thread, pitch = k.thread_id(), k.sgpr(name="pitch")
    corner = [k.block_id("y"), k.block_id("x")]
    for first in corner:
        k.s_mul_i32(first, first, TILE)
    k.s_lshl_b32(pitch, depth, 1)
    sources = [rows_from(k, pointer, first, pitch) for pointer, first in zip((a, b), corner)]

    # Four threads copy a row, and each takes a second one 64 rows on.
    row, chunk = bits(k, thread, 2, 6), bits(k, thread, 0, 2)
    write_at, fetch_at = in_tile(k, row, chunk), {}
    for down in (0, 64):
        k.v_add_u32(row, down, row)
        fetch_at[down] = multiply_add(k, row, pitch, scaled(k, chunk, 16))
    # A wave has 64 rows of each operand. A lane reads 8 of the 32 k of one row in every 16.
    lane_row, group = bits(k, thread, 0, 4), bits(k, thread, 4, 2)
    waves = [bits(k, thread, 7, 1), bits(k, thread, 6, 1)]
    own_rows = [multiply_add(k, wave, 64, lane_row) for wave in waves]
    read_at = [in_tile(k, own, group) for own in own_rows]

    sums = {place: k.agpr(4, "sum") for place in product(range(4), range(4))}
    for block in sums.values():
        k.copy(block, 0)

    with k.loop(0, pitch, PITCH) as byte:
        staged = {(side, down): k.vgpr(4, "staged") for side in range(2) for down in fetch_at}
        for (side, down), data in staged.items():
            at = k.vgpr()
            k.v_add_u32(at, byte, fetch_at[down])
            k.buffer_load_dwordx4(data, at, sources[side], 0, offen=True)

        # Iterations take two buffers in turn, so one barrier is enough.
        base, moved = k.sgpr(), [k.vgpr() for _ in range(3)]
        k.s_and_b32(base, byte, PITCH, stage=1)
        k.s_mul_i32(base, base, 2 * HALF // PITCH, stage=1)
        for at, address in zip(moved, (*read_at, write_at)):
            k.v_add_u32(at, base, address, stage=1)
        for (side, down), data in staged.items():
            k.ds_write_b128(moved[2], data, offset=tiles + side * HALF + down * PITCH, stage=1)
        k.barrier(tiles, stage=1)
        fragments = [[k.vgpr(4, "fragment") for _ in range(4)] for _ in range(2)]
        for side, i in product(range(2), range(4)):
            offset = tiles + side * HALF + 16 * i * PITCH
            k.ds_read_b128(fragments[side][i], moved[side], offset=offset, stage=1)

        for half, ((i, j), block) in product((slice(0, 2), slice(2, 4)), sums.items()):
            left, right = fragments[0][i][half], fragments[1][j][half]
            # With the operands exchanged, a lane gets four neighbours in a row of c.
            k.v_mfma_f32_16x16x16_f16(block, right, left, block, stage=2)

    k.s_lshl_b32(n, n, 2)
    out = rows_from(k, c, corner[0], n)
    column = multiply_add(k, waves[1], 64, scaled(k, group, 4))
    k.v_add_lshl_u32(column, column, corner[1], 2)
    for i in range(4):
        at = multiply_add(k, own_rows[0], n, column)
        k.v_add_u32(own_rows[0], 16, own_rows[0])
        for j in range(4):
            k.buffer_store_dwordx4(sums[i, j], at, out, 0, offen=True, offset=64 * j)
    return k.kernel()


def run(arch: str, m: int, n: int, depth: int) -> float:
    """The largest error on the emulator."""
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, depth)).astype(np.float16) for rows in (m, n))
    c = np.full((m, n), np.nan, np.float32)
    gemm = rocke.device(f"emu:{arch}").load(build(arch).compile())["gemm"]
    gemm.launch((n // TILE, m // TILE), 256, [a, b, c, np.int32(n), np.int32(depth)])
    return float(np.abs(c - a.astype(np.float64) @ b.T.astype(np.float64)).max())


if __name__ == "__main__":
    target = sys.argv[1] if len(sys.argv) > 1 else "gfx942"
    (profile,) = rocke.profile(lambda: print(f"largest error {run(target, 256, 128, 1024):.2g}"))
    print(profile)
