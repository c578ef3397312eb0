"""Random numbers are Philox4x32-10 of the seed and the offset, whatever the layout."""

import numpy as np
import pytest

import rocke.lang as rk
from helpers.devices import skip_unless_served

WORD = np.uint64(0xFFFFFFFF)


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = np.uint64(counter), np.uint64(key)
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & WORD, (p0 >> 32) ^ c3 ^ k1, p0 & WORD
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & WORD, (k1 + np.uint64(0xBB67AE85)) & WORD
    return c0, c1, c2, c3


def expected_bits(seeds, offsets):
    seeds, offsets = np.broadcast_arrays(np.int64(seeds), np.int64(offsets))
    key, block = seeds.astype(np.uint64), (offsets >> 2).astype(np.uint64)
    words = philox([block & WORD, block >> 32, 0 * block, 0 * block], [key & WORD, key >> 32])
    return np.choose(offsets & 3, words).astype(np.uint32).view(np.int32)


def test_the_reference_gives_the_known_answers_of_random123():
    assert philox([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox([WORD] * 4, [WORD] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    digits = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox(*digits) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@rk.kernel
def streams(bits, fractions, seed: int, long_seed: rk.i64, start: int):
    offsets = 4 * start + rk.arange(1024)
    bits[0].store(0, rk.random_bits(seed, offsets))
    bits[1].store(0, rk.random_bits(long_seed, long_seed + rk.arange(1024)))
    bits[2, rk.thread_id()] = rk.random_bits(seed, start + rk.thread_id())
    bits[3].store(0, rk.random_bits(0, rk.arange(4)))
    fractions.store(0, rk.random(seed, offsets))


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_a_seed_has_one_stream(device, codegen):
    skip_unless_served(device, codegen)
    bits, fractions = np.zeros((4, 1024), np.int32), np.full(1024, np.nan, np.float32)
    for seed, long_seed, start in [(7, 2**40 + 4, 100), (-3, 2**34 - 501, -5)]:
        streams(bits, fractions, seed, long_seed, start, device=device, codegen=codegen)
        counting = np.arange(1024)
        np.testing.assert_array_equal(bits[0], expected_bits(seed, 4 * start + counting))
        np.testing.assert_array_equal(bits[1], expected_bits(long_seed, long_seed + counting))
        np.testing.assert_array_equal(bits[2, :32], expected_bits(seed, start + counting[:32]))
        assert bits[3, :4].view(np.uint32).tolist() == list(philox([0] * 4, [0] * 2))
        np.testing.assert_array_equal(fractions, (bits[0].view(np.uint32) >> 8) * 2.0**-24)


@rk.kernel
def at_offsets(seeds, offsets, bits, SEEDS: rk.Const[int], COLUMNS: rk.Const[int]):
    chosen = offsets.load((0, 0), (8, COLUMNS))
    bits.store((0, 0), rk.random_bits(seeds.load((0, 0), (8, SEEDS)), chosen))


@pytest.mark.parametrize(("seeds", "columns"), [(1, 256), (1, 64), (12, 12)])
def test_any_offsets_and_tiles_of_seeds_give_the_same_streams(device, seeds, columns):
    rng = np.random.default_rng(0)
    keys = rng.integers(-(2**31), 2**31, (8, seeds), np.int32)
    offsets = np.int32(np.arange(8)[:, None] * 1001 + np.arange(columns))
    offsets[5], offsets[6], offsets[7] = 9, offsets[0, ::-1], rng.integers(-99, 2**31, columns)
    bits = np.zeros_like(offsets)
    at_offsets(keys, offsets, bits, seeds, columns, device=device)
    np.testing.assert_array_equal(bits, expected_bits(keys, offsets))


def test_one_block_serves_four_offsets_that_are_known_to_be_aligned():
    @rk.kernel
    def noise(out: rk.Tensor[rk.f32, 1], seed: int):
        rk.waves(4)
        for start in rk.tiles(out.shape[0], 1024):
            out.store(start, rk.random(seed, start + rk.arange(1024)))

    assert str(noise.build("gfx942")).count("mul_hi") == 20


def test_offsets_must_be_integers():
    @rk.kernel
    def wrong(out: rk.Tensor[rk.f32, 1]):
        out.store(0, rk.random(0, out.load(0, 64)))

    with pytest.raises(TypeError, match="offsets must be an integer or a tile of them"):
        wrong.build("gfx942")
