"""Triton has no slices, so a masked sum takes a chunk's last state."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs(
    "CHUNK num_warps",
    hopper=[(64, 1), (128, 2), (256, 4), (128, 1)],
    usual=[(64, 1), (128, 2), (256, 2), (128, 1)],
)


@triton.jit
def chain(first_decay, first_gain, decay, gain):
    return first_decay * decay, first_gain * decay + gain


@triton.jit
def selective_scan(u, dt, a, b, c, y, length, STATES: tl.constexpr, CHUNK: tl.constexpr):
    channel, batch = tl.program_id(0), tl.program_id(1)
    own = (batch * tl.num_programs(0) + channel) * length
    rows = tl.arange(0, STATES)[:, None]
    rates = tl.load(a + channel * STATES + rows) * 1.4426950408889634
    state = tl.zeros((STATES, 1), tl.float32)
    for start in range(0, length, CHUNK):
        times = start + tl.arange(0, CHUNK)[None, :]
        inputs = tl.load(u + own + times, times < length, 0.0).to(tl.float32)
        steps = tl.load(dt + own + times, times < length, 0.0).to(tl.float32)
        at = (batch * STATES + rows) * length + times
        into, out_of = tl.load(b + at, times < length, 0.0), tl.load(c + at, times < length, 0.0)
        pair = tl.exp2(rates * steps), into * (steps * inputs)
        decays, gains = tl.associative_scan(pair, 1, chain)
        states = decays * state + gains
        tl.store(y + own + times, tl.sum(states * out_of, 0, keep_dims=True), times < length)
        state = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, states, 0.0), 1, keep_dims=True)


def launch(u, dt, a, b, c, y, **options):
    batch, channels, length = u.shape
    selective_scan[channels, batch](u, dt, a, b, c, y, length, **options)
