"""Attention: dense, variable-length and paged, its gradients, and the cache's update."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, number_or_array, run

Window = tuple[int | None, int | None]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    block_mask: Array | None = None,
    block_size: int | tuple[int, int] | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """softmax(scale * q k') v, in memory linear in the lengths. A row that sees no key gives zeros.

    Args:
        q: [batch, queries, heads, dim], float16 or bfloat16; or [tokens, heads, dim] with
            `cu_seqlens_q`.
        k: likewise, with a number of heads that divides q's.
        v: as `k`, with a head size of its own. Head sizes go up to 576.
        causal: a query sees no key after its own position. The last query is at the last key.
        window: (left, right): how many keys before and after its position a query sees. None or -1
            is no limit.
        scale: by default 1 / sqrt(dim).
        softcap: scaled scores become softcap * tanh(score / softcap), before any bias.
        bias: broadcast to [batch, heads, queries, keys], and added. If boolean, False hides a key.
            With variable lengths, a query is NaN if the bias does not reach it or a key it sees.
        alibi_slopes: [heads] or [batch, heads]; slope * distance is subtracted.
        sinks: [heads]: one more logit in each row, which has no value.
        block_mask: boolean, broadcast to [batch, heads, blocks of queries, blocks of keys]. Blocks
            that are False are hidden, and their work is skipped.
        block_size: of `block_mask`: one number or (queries, keys); by default 128.
        cu_seqlens_q: [batch + 1] integers: where each sequence starts, then where the last ends.
        cu_seqlens_k: likewise for `k` and `v`.
        return_lse: give (out, lse), with each row's float32 log-sum-exp as [batch, heads, queries]
            or [heads, tokens]. It is -inf for a row that sees nothing.
        config: a tile and schedule in place of the dispatcher's.
    """
    window = _sides(window)
    return run("attention", locals())


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    cu_seqlens_q: Array,
    seqlens_k: Array,
    *,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """`attention` over a paged cache, for any mix of prefill and decode.

    A slot that no query of its sequence sees never affects the output, even if it holds NaN. Keys
    are hidden if they are past the block table, or in a page that the cache lacks, such as -1.

    Args:
        q: [tokens, heads, dim].
        k_cache: [pages, page_size, kv_heads, dim], of q's type or an 8-bit float.
        v_cache: likewise, with a head size of its own.
        block_table: [batch, pages of a sequence] integers.
        cu_seqlens_q: [batch + 1] integers.
        seqlens_k: [batch] integers: the keys of each sequence, those of its queries among them.
        k_scale: what the cache's keys are multiplied by: a number, or an array of one or kv_heads.
        v_scale: likewise for its values.
    """
    window = _sides(window)
    k_factor, k_scale = number_or_array(k_scale)
    v_factor, v_scale = number_or_array(v_scale)
    return run("paged_attention", locals())


def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    block_mask: Array | None = None,
    block_size: int | tuple[int, int] | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array, Array]:
    """The gradients (dq, dk, dv) of `attention`, for head sizes up to 256.

    The keywords are those of the forward call. `lse` already holds its sinks, so they may be left
    out unless they are beyond 2048 and within float32's rounding of a row's logits.

    Args:
        dout: the gradient of the output.
        out: what `attention` gave.
        lse: what it gave with `return_lse`.
        deterministic: give the same bits on every run, which on Hopper is slower.
        dq: where that gradient goes; likewise `dk` and `dv`.
    """
    window = _sides(window)
    return run("attention_backward", locals())


def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    cu_seqlens_q: Array,
    seqlens_k: Array,
    *,
    q: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """Writes new tokens to the last slots of their sequences. Gives `q` rotated, or else None.

    The table and lengths are those of the `paged_attention` call that follows, so `seqlens_k`
    counts the new tokens. A token is dropped if it is past the block table, or if the cache lacks
    its page.

    Args:
        k: [tokens, kv_heads, dim]; likewise `v`.
        q: [tokens, heads, dim], to be rotated as the keys are.
        cos: [positions, pairs]; with `sin`, it rotates the first 2 * pairs elements of each key.
            Those are NaN for a position outside the tables.
        interleaved: whether a pair is two neighbours, and not one element from each half.
        k_scale: keys are divided by it, and an 8-bit cache saturates; likewise `v_scale`.
    """
    k_factor, k_scale = number_or_array(k_scale)
    v_factor, v_scale = number_or_array(v_scale)
    return run("append_kv", locals())


def _sides(window: Any) -> Any:
    if isinstance(window, (tuple, list)):
        return [-1 if side is None else side for side in window]
    return window
