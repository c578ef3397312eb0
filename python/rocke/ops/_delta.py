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
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """The rule over whole sequences, in chunks on the matrix units.

    Args:
        q, k: [batch, seq, heads, keys], float16 or bfloat16. With `cu_seqlens`, no tensor has the
            batch axis, and the sequences are end to end.
        v: [batch, seq, value heads, values]. Its heads are a multiple of q's.
        g, beta: [batch, seq, value heads]. g is the logarithm of the decay.
        scale: by default 1 / sqrt(keys).
        normalize: divide each q and k by its length first.
        initial_state: [sequences, value heads, keys, values]; by default zeros.
        final_state: float32, to receive the last state. It may be `initial_state` itself.

    Returns:
        The output, shaped like v. With `return_state` or `final_state`, (output, last state).
    """
    return run("gated_delta_rule", locals())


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
