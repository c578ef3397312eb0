"""Linear attention by the gated delta rule. For each token, with a state S of [keys, values]:

S = exp(g) * S;  S += outer(k, beta * (v - k @ S));  out = scale * q @ S
"""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    return_state: bool = False,
    final_state: Array | None = None,
    training: bool = False,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """The rule over whole sequences, in chunks on the matrix units.

    Args:
        q, k: [batch, seq, heads, keys], float16 or bfloat16; or float32, which goes a token at a
            time. With `cu_seqlens`, no tensor has the batch axis, and the sequences are end to end.
        v: [batch, seq, value heads, values]. Its heads are a multiple of q's.
        g, beta: [batch, seq, value heads]. g is the logarithm of the decay. It may also be
            [batch, seq, value heads, keys], with a decay for each row of the state.
        scale: by default 1 / sqrt(keys).
        normalize: divide each q and k by its length first.
        initial_state: [sequences, value heads, keys, values]; by default zeros.
        final_state: float32, to receive the last state. It may be `initial_state` itself.
        training: use the backward pass's kernels where they are quicker. They round otherwise,
            and go a token at a time through a whole sequence where these would through one chunk.

    Returns:
        The output, shaped like v. With `return_state` or `final_state`, (output, last state).
    """
    return run("gated_delta_rule", locals())


def gated_delta_rule_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Array | None = None,
    dfinal_state: Array | None = None,
    cu_seqlens: Array | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    dg: Array | None = None,
    dbeta: Array | None = None,
    dinitial_state: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """The gradients of `gated_delta_rule`, summed in a fixed order.

    It takes the forward pass's arguments, and none of its results.

    Args:
        dout: the gradient of the output, with the shape and type of v.
        dfinal_state: the gradient of the last state; by default zeros.

    Returns:
        (dq, dk, dv, dg, dbeta), and after those dinitial_state if there is an `initial_state`.
        Each has the shape and type of its argument.
    """
    return run("gated_delta_rule_backward", locals())


def gated_delta_step(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    slots: Array | None = None,
    scale: float | None = None,
    normalize: bool = False,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """The output for one more token of each sequence, in float32. `state` is updated in place.

    The tensors are those of `gated_delta_rule` without the axis of the sequence. With `slots`,
    `state` is a pool and sequence i has state[slots[i]]; no two may have the same. One whose slot
    is outside the pool gets zeros and changes nothing.
    """
    return run("gated_delta_step", locals())


def causal_conv1d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    state: Array | None = None,
    slots: Array | None = None,
    cu_seqlens: Array | None = None,
    has_initial_state: Array | None = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """Filters each channel over its last few tokens, as a recurrent layer does to its input.

    A result has the same bits however its sequence is cut into calls.

    Args:
        x: [batch, seq, channels]. With a state, [batch, channels] is one token of each sequence.
        w: [channels, taps]. The last tap multiplies the token itself.
        activation: "silu", "relu", "relu2", "gelu" or "gelu_tanh", after `bias`.
        state: [sequences, channels, taps - 1 or more]: the tokens before x, oldest first. It is
            updated in place. Without it those are zeros.
        slots: `state` is a pool, and sequence i has state[slots[i]]; no two may have the same. One
            whose slot is outside the pool gets zeros and changes nothing.
        cu_seqlens: x is [tokens, channels], and sequence i is x[cu_seqlens[i]:cu_seqlens[i + 1]].
        has_initial_state: [sequences]. Where it is false, the state is taken for zeros.
    """
    return run("causal_conv1d", locals())
