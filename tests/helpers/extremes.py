"""Runs the candidates of any op's call on values from the ends of each format.

    random = np.random.default_rng(0)
    x = near_end(random, (8, 300), BF16, "top")
    for config, out in each_candidate(ops.softmax, x, device=device):
        assert reference.softmax_error(out, x) <= 1, config

By default a sample of the candidates runs, on one draw of the values. With ROCKE_TEST_EXTREMES=N
every candidate runs, on N draws.
"""

import os
import zlib

import ml_dtypes
import numpy as np

import rocke

EXHAUSTIVE = "ROCKE_TEST_EXTREMES" in os.environ
SEEDS = range(int(os.environ.get("ROCKE_TEST_EXTREMES", 1)))
_BINADES = 3


def limits(dtype):
    """The least and the largest magnitude that is not zero."""
    if "int" in np.dtype(dtype).name:
        return 1.0, float(ml_dtypes.iinfo(dtype).max)
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_subnormal), float(info.max)


def near(random, shape, dtype, size, signed=True):
    """Magnitudes from `size` / 8 to `size`, which may be an array, kept within the format."""
    x = np.clip(size * np.exp2(-random.uniform(0, _BINADES, shape)), *limits(dtype))
    name = np.dtype(dtype).name
    if signed and not name.startswith("uint") and "e8m0" not in name:
        x = x * random.choice([-1, 1], shape)
    return (np.rint(x) if "int" in name else x).astype(dtype)


def near_end(random, shape, dtype, end, signed=True):
    """Values at the "top" or the "bottom" of a format, or at "both". Some are the very end."""
    least, most = limits(dtype)
    sizes = {"top": [most * 2], "bottom": [least * 4], "both": [most * 2, least * 4]}[end]
    return near(random, shape, dtype, random.choice(sizes, shape), signed)


def candidates(op, *args, **keywords):
    """Every configuration that the dispatcher could run the call with, best first."""
    ranked = rocke.ops.explain(op, *args, **keywords).candidates
    return [each.config for each in ranked if not each.obstacle]


def sample(configs, count, seed):
    """The best, then others whose words differ most from those taken, such as by a split."""
    random = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    taken, rest = configs[:1], [str(each) for each in random.permutation(configs[1:])]

    def keys(config):
        return {word.partition("=")[0] for word in config.split()}

    while rest and len(taken) < count:
        rest.sort(key=lambda config: min(len(keys(config) ^ keys(each)) for each in taken))
        taken.append(rest.pop())
    return taken


def each_candidate(op, *args, count=3, **keywords):
    """(config, what op(*args, **keywords) gives with it), for `count` candidates or for all."""
    configs = candidates(op, *args, **keywords)
    for config in configs if EXHAUSTIVE else sample(configs, count, configs):
        yield config, op(*args, config=config or None, **keywords)
