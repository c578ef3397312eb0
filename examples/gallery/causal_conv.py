"""A short causal convolution of each channel, then SiLU. Rows before the first read as zero."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs("TIMES CHANNELS", usual=[(16, 256), (32, 128), (64, 128), (8, 512)])


@rk.kernel(configs=CONFIGS)
def causal_conv(
    x: rk.Tensor3,  # [batch, length, channels]
    w: rk.Tensor2,  # [TAPS, channels]
    bias: rk.Tensor1,
    out: rk.Tensor3,
    TAPS: rk.Const[int],
    TIMES: rk.Const[int],
    CHANNELS: rk.Const[int],
):
    j, i, batch = rk.grid(rk.cdiv(x.shape[2], CHANNELS), rk.cdiv(x.shape[1], TIMES), x.shape[0])
    sums = bias.load(j * CHANNELS, CHANNELS).to(rk.f32)
    for tap in rk.unroll(range(TAPS)):
        part = x[batch].load((i * TIMES + tap - (TAPS - 1), j * CHANNELS), (TIMES, CHANNELS))
        sums = rk.fma(part.to(rk.f32), w[tap].load(j * CHANNELS, CHANNELS).to(rk.f32), sums)
    out[batch].store((i * TIMES, j * CHANNELS), rk.silu(sums))


def problem(draw, batch=2, length=37, channels=264, taps=4):
    x, w = draw.normal((batch, length, channels)), draw.normal((taps, channels))
    return {
        "x": x,
        "w": w,
        "bias": draw.normal(channels),
        "out": draw.output(x.shape),
        "TAPS": taps,
    }


def reference(x, w, bias, TAPS, **_):
    padded = np.pad(x, ((0, 0), (TAPS - 1, 0), (0, 0)))
    sums = bias + sum(w[tap] * padded[:, tap : tap + x.shape[1]] for tap in range(TAPS))
    return {"out": sums / (1 + np.exp(-sums))}


if __name__ == "__main__":
    check(globals())
