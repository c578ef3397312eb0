"""Under batch_invariant a query's bits depend on nothing but itself and the keys that it sees."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, HALVES, normal
from helpers.attention import pick, seeded, starts
from helpers.caches import random_cache
from helpers.extremes import candidates
from rocke import ops, reference

CHUNK = 45  # queries, which cross the end of a segment of keys


def same_bits(a, b):
    return all(x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True))


def some_of(random, listed, device):
    count = 1 if device.startswith("emu") else 3
    return [None, *(pick(random, *listed) for _ in range(count))]


def options_for(random, heads, seed):
    return (
        {},
        {"window": (1100, 0), "sinks": normal(random, (heads,), np.float32)},
        {"softcap": 20.0, "alibi_slopes": random.random(heads, np.float32) / 50},
    )[seed]


@pytest.mark.parametrize("seed", range(3))
def test_a_request_has_the_same_bits_in_any_batch_and_any_chunks(device, seed):
    random = seeded("invariant", device, seed)
    heads, dim, dtype = (2, 3, 1)[seed], (64, 32, 128)[seed], pick(random, *HALVES)
    length = (1050, 2070, 1050)[seed]
    others = [int(x) for x in random.integers(1, 600, 2)]
    *caches, table = random_cache(random, [length, *others], 16, 1, (dim, dim), dtype)
    # Large enough that rows raise their maxima at different steps.
    q = normal(random, (CHUNK, heads, dim), dtype) * dtype.type(4)
    options = options_for(random, heads, seed)

    def run(first, end, company=(), spare=0, every=False):
        """Queries [first, end) of the chunk, after other sequences with so many queries each."""
        rows = np.concatenate([normal(random, (sum(company), heads, dim), dtype), q[first:end]])
        pages = np.pad(table[[*range(1, len(company) + 1), 0]], ((0, 0), (0, spare)))
        lengths = np.int32([*others[: len(company)], length - CHUNK + end])
        args = rows, *caches, pages, starts([*company, end - first]), lengths
        listed = candidates(ops.paged_attention, *args, device=device, **options)
        for config in some_of(random, listed, device) if every else [None]:
            out, lse = ops.paged_attention(
                *args, return_lse=True, config=config, device=device, **options
            )
            yield out[sum(company) :], lse[:, sum(company) :]

    with rocke.batch_invariant():
        whole = *caches, table[:1], starts([CHUNK]), np.int32([length])
        best = ops.explain(ops.paged_attention, q, *whole, device=device, **options).config
        out, lse = ops.paged_attention(
            q, *whole, return_lse=True, config=f"{best} splits=1", device=device, **options
        )
        assert reference.paged_attention_error(out, q, *whole, lse=lse, **options) <= 1
        cut = int(random.integers(2, CHUNK - 1))
        for first, end, *how in (
            (0, cut, (1, 20)),
            (cut, CHUNK, (), 300, True),
            (CHUNK - 1, CHUNK, (1, 1), 0, True),
            (5, 6, (30,)),
        ):
            for results in run(first, end, *how):
                assert same_bits(results, (out[first:end], lse[:, first:end])), (first, end)

        k, v = (x[table[0, : -(-length // 16)]].reshape(1, -1, 1, dim)[:, :length] for x in caches)
        dense = {"causal": True, "device": device, **options}
        for config in some_of(random, candidates(ops.attention, q[None], k, v, **dense), device):
            results = ops.attention(q[None], k, v, return_lse=True, config=config, **dense)
            assert same_bits(results, (out, lse)), config


def test_a_block_mask_gives_the_same_bits_in_any_batch(device):
    random = seeded("blocks")
    q, k, v = (normal(random, (2, length, 1, 32), BF16) * 2 for length in (70, 1100, 1100))
    mask = random.random((2, 1, 5, 18)) < 0.5
    how = {"block_size": (16, 64), "device": device}
    with rocke.batch_invariant():
        both = ops.attention(q, k, v, block_mask=mask, **how)
        one = ops.attention(q[1:, 32:], k[1:], v[1:], block_mask=mask[1:, :, 2:], **how)
    assert same_bits([one], [both[1:, 32:]])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("tile=64x64", "must have 32 keys"),
        ("tile=128x32 atom=32", "order of their own"),
        ("tile=64x32 splits=2", "at least 3"),
    ],
)
def test_a_configuration_with_other_bits_is_refused(config, message):
    q, k = np.zeros((1, 4, 1, 64), BF16), np.zeros((1, 2070, 1, 64), BF16)
    with rocke.batch_invariant(), pytest.raises(ValueError, match=message):
        ops.attention(q, k, k, config=config, device="emu:gfx942")
