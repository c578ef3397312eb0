"""The gated delta rule, a token at a time.

Each step shrinks an error in a column of the state, or leaves its length, so long as g <= 0 and
0 <= beta |k|^2 <= 2. So the bounds are in terms of lengths: roundings are taken to add in squares,
and to decay with the state. Where each channel has a gate, that is with its slowest channel.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._fields import HALVES, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem

_TOKENS = ("q", "k", "v", "g", "beta")


def _sequence(
    tokens: list[Real], state: Real, scale: float | None = None, normalize: bool = False
) -> tuple[Real, Real, Real, Real]:
    """The output and the last state, each followed by the size of what was rounded into it."""
    q, k, v, g, beta = tokens
    if normalize:
        q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    out, sizes = np.zeros((2, *v.shape))
    squares = (state**2).sum(1)
    for t, decays in enumerate(np.exp(g if g.ndim == 3 else g[..., None])):
        state, decay = state * decays[..., None], decays.max(-1, keepdims=True)
        predicted = (k[t] * state).sum(1)
        state = state + k[t] * (beta[t, :, None] * (v[t] - predicted))[:, None]
        strength = beta[t, :, None] ** 2 * (k[t] ** 2).sum(1)
        squares = squares * decay**2 + strength * (v[t] ** 2 + predicted**2)
        out[t], sizes[t] = (q[t] * state).sum(1), np.sqrt(squares * (q[t] ** 2).sum(1))
    return out, sizes, state, np.broadcast_to(np.sqrt(squares)[:, None], state.shape)


def _spans(length: int, cu_seqlens: Any) -> list[Any]:
    """What picks each sequence from the first axis."""
    if cu_seqlens is None:
        return list(range(length))
    return [slice(*ends) for ends in pairwise(np.clip(cu_seqlens, 0, length))]


def _batch(
    *tensors: Any, initial_state: Any = None, cu_seqlens: Any = None, **options: Any
) -> tuple[Real, Real, Real, Real]:
    options.pop("training", None)  # it chooses kernels
    tokens = [real(each) for each in tensors]
    k, v = tokens[1:3]
    spans = _spans(len(v), cu_seqlens)
    out, sizes = np.zeros((2, *v.shape))
    states, state_sizes = np.zeros((2, len(spans), v.shape[-2], k.shape[-1], v.shape[-1]))
    for i, span in enumerate(spans):
        first = states[i] if initial_state is None else real(initial_state[i])
        made = _sequence([each[span] for each in tokens], first, **options)
        out[span], sizes[span], states[i], state_sizes[i] = made
    return out, sizes, states, state_sizes


def gated_delta_rule(*tensors: Any, **keywords: Any) -> tuple[Real, Real]:
    """(output, last state), from the arguments of the op."""
    return _batch(*tensors, **keywords)[::2]


def gated_delta_rule_error(result: Any, final_state: Any, *tensors: Any, **keywords: Any) -> float:
    """The worst error as a fraction of what rounding allows. `final_state` may be None.

    The operands of a chunk's products are rounded to the type of v.
    """
    out, sizes, states, state_sizes = _batch(*tensors, **keywords)
    limits = ml_dtypes.finfo(result.dtype)
    unit, floor = float(limits.eps), 8 * float(limits.smallest_subnormal) + 2.0**-50
    error = worst_error(result, out, unit * sizes + floor)
    if final_state is None:
        return error
    return max(error, worst_error(final_state, states, unit * state_sizes + floor))


def _sequence_backward(
    tokens: list[Real], state: Real, dstate: Real, scale: float | None, normalize: bool
) -> list[Real]:
    dout, *given, v, g, beta = tokens
    scale = given[0].shape[-1] ** -0.5 if scale is None else scale
    group = v.shape[1] // given[0].shape[1]
    lengths = [np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) if normalize else 1 for x in given]
    units = [x / length for x, length in zip(given, lengths)]
    q, k = (np.repeat(x, group, 1)[..., None] for x in units)
    decays = np.exp(g if g.ndim == 3 else g[..., None])[..., None]
    decayed, errors = [], []
    for t, decay in enumerate(decays):
        decayed.append(state * decay)
        errors.append(v[t] - (k[t] * decayed[t]).sum(1))
        state = decayed[t] + k[t] * (beta[t, :, None] * errors[t])[:, None]
    dq, dk, dg = np.zeros((3, *k.shape[:-1]))
    dv, dbeta = np.zeros(v.shape), np.zeros(beta.shape)
    for t in reversed(range(len(v))):
        change, dread = (beta[t, :, None] * errors[t])[:, None], scale * dout[t, :, None]
        dq[t] = ((decayed[t] + k[t] * change) * dread).sum(2)
        dstate = dstate + q[t] * dread
        dchange = (k[t] * dstate).sum(1)
        dv[t], dbeta[t] = beta[t, :, None] * dchange, (dchange * errors[t]).sum(1)
        dk[t] = (dstate * change - decayed[t] * dv[t, :, None]).sum(2)
        dstate = dstate - k[t] * dv[t, :, None]
        dg[t], dstate = (dstate * decayed[t]).sum(2), dstate * decays[t]
    found = []
    for by_head, unit, length in zip((dq, dk), units, lengths):
        total = by_head.reshape(*unit.shape[:2], group, unit.shape[2]).sum(2)
        found.append((total - normalize * unit * (unit * total).sum(-1, keepdims=True)) / length)
    return [*found, dv, dg if g.ndim == 3 else dg.sum(2), dbeta, dstate]


def gated_delta_rule_backward(
    *tensors: Any,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Any = None,
    dfinal_state: Any = None,
    cu_seqlens: Any = None,
) -> tuple[Real, ...]:
    """The op's results, from its arguments."""
    tokens = [real(each) for each in tensors]
    k, v = tokens[2:4]
    spans = _spans(len(v), cu_seqlens)
    zeros = np.zeros((len(spans), v.shape[-2], k.shape[-1], v.shape[-1]))
    first, dlast = (zeros if x is None else real(x) for x in (initial_state, dfinal_state))
    found, dfirst = [np.zeros(each.shape) for each in tokens[1:]], zeros.copy()
    for i, span in enumerate(spans):
        own = [each[span] for each in tokens]
        *made, dfirst[i] = _sequence_backward(own, first[i], dlast[i], scale, normalize)
        for whole, part in zip(found, made):
            whole[span] = part
    return (*found,) if initial_state is None else (*found, dfirst)


def gated_delta_rule_backward_error(results: Any, *tensors: Any, **keywords: Any) -> float:
    """The worst error of the op's results, as a fraction of what rounding allows.

    An element comes from sums of rounded terms that are about as large as its neighbours. So it is
    allowed some roundings of itself and of the root mean square of its line along the last axis
    and of its tensor. In float32 the roundings of all tokens add up.
    """
    worst, dtype = 0.0, tensors[0].dtype
    unit = float(ml_dtypes.finfo(dtype).eps) * (64 if dtype == np.float32 else 4)
    for result, exact in zip(results, gated_delta_rule_backward(*tensors, **keywords), strict=True):
        if exact.size:
            squares = np.nan_to_num(exact) ** 2
            sizes = np.sqrt(squares + squares.mean(-1, keepdims=True) + squares.mean())
            floor = float(ml_dtypes.finfo(result.dtype).smallest_subnormal) + 2.0**-120
            worst = max(worst, worst_error(result, exact, unit * sizes + floor))
    return worst


def _step(
    tensors: tuple[Any, ...], slots: Any = None, **options: Any
) -> tuple[Real, Real, Real, Real]:
    tokens, states = [real(each) for each in tensors[:5]], real(tensors[5])
    out, sizes = np.zeros((2, *tokens[2].shape))
    state_sizes = np.zeros(states.shape)
    for i, slot in enumerate(range(len(out)) if slots is None else slots):
        if 0 <= slot < len(states):
            made = _sequence([each[i, None] for each in tokens], states[slot], **options)
            out[i, None], sizes[i, None], states[slot], state_sizes[slot] = made
    return out, sizes, states, state_sizes


def gated_delta_step(*tensors: Any, **keywords: Any) -> tuple[Real, Real]:
    """(output, the state afterwards), from the arguments of the op, which stay as they are."""
    return _step(tensors, **keywords)[::2]


def gated_delta_step_error(result: Any, state: Any, *tensors: Any, **keywords: Any) -> float:
    """`state` is as the op left it, and the last of `tensors` as it was before."""
    out, sizes, states, state_sizes = _step(tensors, **keywords)
    unit = ULP * (16 + float(np.abs(np.nan_to_num(real(tensors[3]), neginf=0)).max(initial=0)))
    return max(
        worst_error(result, out, unit * sizes), worst_error(state, states, unit * state_sizes)
    )


class _Rule(Problem):
    normalize = True
    batch: int = 2
    heads: int = flag(2, "of q and k")
    value_heads: int = 4
    keys: int = flag(128, "the size of a head of q and k")
    values: int = flag(128, "the size of a head of v")
    dtype: str = flag("bf16", type=dtype_among(*HALVES))
    by_channel: bool = flag(False, "give each channel of the keys a gate of its own")

    def tokens(self, data: Data, *leading: int) -> dict[str, Any]:
        gates = (*leading, self.value_heads)
        decays = (*gates, self.keys) if self.by_channel else gates
        return {
            "q": data.normal((*leading, self.heads, self.keys), self.dtype),
            "k": data.normal((*leading, self.heads, self.keys), self.dtype),
            "v": data.normal((*gates, self.values), self.dtype),
            "g": data.made(decays, "f32", lambda random: -random.exponential(0.05, decays)),
            "beta": data.uniform(gates, "f32", 0, 1),
        }

    def state(self, data: Data) -> Any:
        return data.normal((self.batch, self.value_heads, self.keys, self.values), "f32", 0.1)


class DeltaRule(_Rule):
    """The gated delta rule over whole sequences, from a random state."""

    op = "gated_delta_rule"
    return_state = True
    seqlen: int = 128

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.tokens(data, self.batch, self.seqlen) | {"initial_state": self.state(data)}

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("out", "final_state", *_TOKENS))
        keywords = self.keywords("return_state") | {"initial_state": arrays["initial_state"]}
        return gated_delta_rule_error(*tensors, **keywords)


class DeltaRuleBackward(_Rule):
    """The gradients of the gated delta rule, from those of its output and its last state."""

    op = "gated_delta_rule_backward"
    seqlen: int = 128

    def inputs(self, data: Data) -> dict[str, Any]:
        tokens = self.tokens(data, self.batch, self.seqlen)
        states = {name: self.state(data) for name in ("initial_state", "dfinal_state")}
        return {"dout": data.normal(tokens["v"].shape, self.dtype)} | tokens | states

    def error(self, arrays: Arrays) -> float:
        results = [arrays[f"d{name}"] for name in (*_TOKENS, "initial_state")]
        states = {name: arrays[name] for name in ("initial_state", "dfinal_state")}
        tensors = (arrays[name] for name in ("dout", *_TOKENS))
        return gated_delta_rule_backward_error(results, *tensors, **self.keywords(), **states)


class DeltaStep(_Rule):
    """One token of the gated delta rule, which updates the state."""

    op = "gated_delta_step"

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.tokens(data, self.batch) | {"state": self.first_state(data.has_values)}

    def first_state(self, has_values: bool = True) -> Any:
        """The same each time, since the op overwrites it."""
        return self.state(Data(np.random.default_rng(0) if has_values else None))

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("out", "state", *_TOKENS))
        return gated_delta_step_error(*tensors, self.first_state(), **self.keywords())


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (DeltaRule(1, 1, 2, 56, 40, seqlen=70), DeltaStep(3, 1, 2, 56, 40, "f16"))
    yield DeltaRule(1, 1, 2, 56, 40, seqlen=70, by_channel=True)
    yield DeltaStep(3, 1, 2, 56, 40, by_channel=True)
    yield DeltaRuleBackward(1, 1, 2, 56, 40, seqlen=70)
    if not device.emulated:
        yield from (DeltaRuleBackward(seqlen=300), DeltaRuleBackward(keys=256, dtype="f16"))
        yield DeltaRuleBackward(by_channel=True)
        yield DeltaRule(seqlen=300, by_channel=True)
        yield from (DeltaRule(seqlen=300), DeltaRule(keys=256, dtype="f16"), DeltaStep(16))
