"""Mamba's recurrence, h = exp(dt * a) * h + dt * u * b and y = c . h, as a scan over each chunk."""

import math

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "CHUNK WAVES",
    hopper=[(64, 1), (128, 2), (256, 4), (128, 1)],
    usual=[(64, 1), (128, 2), (256, 2), (128, 1)],
)


def chain(earlier, later):
    """Two steps of the form h -> decay * h + gain, as one."""
    return earlier[0] * later[0], rk.fma(earlier[1], later[0], later[1])


@rk.kernel(configs=CONFIGS)
def selective_scan(
    u: rk.Tensor3,  # [batch, channels, length]
    dt: rk.Tensor3,
    a: rk.Tensor2,  # [channels, STATES]
    b: rk.Tensor3,  # [batch, STATES, length]
    c: rk.Tensor3,
    y: rk.Tensor3,
    STATES: rk.Const[int],
    CHUNK: rk.Const[int],
    WAVES: rk.Const[int],
):
    rk.waves(WAVES)
    channel, batch = rk.grid(u.shape[1], u.shape[0])
    rates, state = a[channel].load(0, STATES)[:, None] * math.log2(math.e), rk.zeros((STATES, 1))
    for start in range(0, u.shape[2], CHUNK):
        inputs, steps = (x[batch, channel].load(start, CHUNK).to(rk.f32) for x in (u, dt))
        into, out_of = (x[batch].load((0, start), (STATES, CHUNK)) for x in (b, c))
        decays, gains = rk.scan((rk.exp2(rates * steps), into * (steps * inputs)), chain, axis=1)
        states = rk.fma(decays, state, gains)
        y[batch, channel].store(start, (states * out_of).sum(axis=0))
        state = states[:, -1:]


def problem(draw, batch=2, channels=3, length=300, states=16):
    shape = (batch, channels, length)
    b, c = (draw.normal((batch, states, length)) for _ in range(2))
    a = draw.normal((channels, states), np.float32, 0.1, -0.5)
    inputs = {"u": draw.normal(shape), "dt": draw.normal(shape, scale=0.02, mean=0.1)}
    return {**inputs, "a": a, "b": b, "c": c, "y": draw.output(shape), "STATES": states}


def reference(u, dt, a, b, c, **_):
    state, y = 0, np.empty_like(u)
    for t in range(u.shape[2]):
        step = dt[:, :, t, None]
        state = np.exp(step * a) * state + step * u[:, :, t, None] * b[:, None, :, t]
        y[:, :, t] = (state * c[:, None, :, t]).sum(axis=2)
    return {"y": y}


if __name__ == "__main__":
    check(globals())
