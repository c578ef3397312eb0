"""Random attention problems, and the small ones whose answers are known."""

import zlib

import numpy as np

from helpers.arrays import F16, HALVES, nans, normal, strided
from helpers.extremes import EXHAUSTIVE, candidates, sample
from rocke import ops, reference


def seeded(*words):
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def starts(lengths, dtype=np.int32):
    return np.cumsum([0, *lengths]).astype(dtype)


def laid_out(random, values, aligned):
    """`values` with its leading axes in any order and padded, and NaN between them."""
    step = 1 if aligned else pick(random, 1, 1, 2)
    strides = [step] * values.ndim
    step *= values.shape[-1]
    for axis in random.permutation(values.ndim - 1):
        step += pick(random, 0, 8) if aligned else pick(random, 0, 1, 2, 4)
        strides[axis] = -step if not aligned and random.random() < 0.2 else step
        step *= max(values.shape[axis], 1)
    return strided(values, strides, 0 if aligned else pick(random, 0, 1, 4))


def random_options(random, batch, heads, queries, keys):
    """The keywords that dense, ragged and paged calls share."""
    shape = (pick(random, 1, batch), pick(random, 1, heads), pick(random, 1, queries), keys)
    choices = {
        "window": (pick(random, 0, 7, 70, None), pick(random, 0, 9, -1)),
        "scale": pick(random, 0.3, 0.05, -0.2),
        "softcap": pick(random, 1.5, 30.0),
        "bias": pick(
            random, random.random(shape) < 0.7, normal(random, shape, pick(random, F16, np.float32))
        ),
        "alibi_slopes": random.random(pick(random, (heads,), (batch, heads)), np.float32) / 4,
        "sinks": normal(random, (heads,), np.float32) * 3,
    }
    chosen = {name: value for name, value in choices.items() if random.random() < 0.3}
    return chosen | {"causal": bool(random.random() < 0.5)}


def random_problem(random, dims):
    """q, k, v and the keywords of a dense or ragged call."""
    batch, kv_heads = pick(random, 1, 2, 3), pick(random, 1, 2)
    heads = kv_heads * pick(random, 1, 1, 2, 3)
    lengths = [[pick(random, 0, 1, 17, 64, 75, 150) for _ in range(batch)] for _ in "qk"]
    longest = [max(*each, 5) for each in lengths]
    options = random_options(random, batch, heads, *longest)
    if random.random() < 0.4:
        leading = [(sum(each) + 2,) for each in lengths]  # the last two are no sequence's
        options["cu_seqlens_q"], options["cu_seqlens_k"] = (
            starts(lengths[0]),
            starts(lengths[1], np.int64),
        )
    else:
        leading = [(batch, each) for each in longest]
        if random.random() < 0.3:
            size = options["block_size"] = pick(random, (16, 32), (64, 64), (25, 7))
            counts = [-(-length // each) for length, each in zip(longest, size)]
            options["block_mask"] = random.random((pick(random, 1, heads), *counts)) < 0.5
    dtype, aligned = pick(random, *HALVES), random.random() < 0.75
    shapes = [(*leading[0], heads, dims[0]), *((*leading[1], kv_heads, dim) for dim in dims)]
    return *(laid_out(random, normal(random, shape, dtype), aligned) for shape in shapes), options


def some_configs(op, *args, device, **options):
    """The default and two unlike it. On a GPU, where they are quick to run, all."""
    listed = candidates(op, *args, device=device, **options)
    return listed if EXHAUSTIVE or not device.startswith("emu") else sample(listed, 3, listed)


def checked_forward(device, q, k, v, config=None, **options):
    out = nans((*q.shape[:-1], v.shape[-1]), q.dtype)
    _, lse = ops.attention(
        q, k, v, out=out, return_lse=True, config=config, device=device, **options
    )
    assert reference.attention_error(out, q, k, v, lse=lse, **options) <= 1, config
    return out, lse


def ramp(queries, keys, dim=32):
    """With these, a row's output is the mean of j + 1 over the keys j that it sees."""
    v = np.broadcast_to(np.arange(1, keys + 1).reshape(1, -1, 1, 1), (1, keys, 1, dim))
    return tuple(
        strided(x.astype(F16)) for x in (np.zeros((1, queries, 1, dim)), np.ones(v.shape), v)
    )


def column(out):
    """The one value of each row."""
    rows = np.asarray(out, np.float32).reshape(-1, out.shape[-1])
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()
