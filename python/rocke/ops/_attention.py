"""Attention: dense, variable-length and paged, its gradients, and the cache's update."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, as_signed, number_or_array, run

Window = tuple[int | None, int | None]
_OF_NEW_TOKENS = [
    "k",
    "v",
    "cos",
    "sin",
    "interleaved",
    "positions",
    "q_norm",
    "k_norm",
    "norm_eps",
    "norm_offset",
]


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
    key_ranges: Array | None = None,
    q_scale: Array | float | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    quantize_q: bool = False,
    dropout: float = 0.0,
    seed: int | Array = 0,
    offset: int | Array = 0,
    return_lse: bool = False,
    out_dtype: Any = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """softmax(scale * q k') v, in memory linear in the lengths. A row that sees no key gives zeros.

    Args:
        q: [batch, queries, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. It is
            float32, float16, bfloat16 or an 8-bit float.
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
        key_ranges: [batch, 2] integers: each sequence's first key, and the one after its last. The
            others are padding, which is hidden and skipped, and still counts towards positions.
        q_scale: what q is multiplied by: a number, or an array that broadcasts to its rows.
        k_scale: what k is multiplied by: a number, or an array of one or kv_heads.
        v_scale: likewise for v.
        quantize_q: round a 16-bit q to the 8-bit type of the keys, with a scale for each row.
        dropout: the chance that a weight is set to zero. The others are divided by 1 - dropout.
            The lse is that of all the weights.
        seed, offset: which weights are dropped is a function of these and of the sequence, the
            head, the query and the key. Each is a number, or an array of one integer or of one for
            each sequence. With a seed for each, a sequence's place in the batch does not matter.
        out_dtype: float16 or bfloat16, if all of q, k and v have 8 bits; by default bfloat16.
        return_lse: give (out, lse), with each row's float32 log-sum-exp as [batch, heads, queries]
            or [heads, tokens]. It is -inf for a row that sees nothing.
        config: a tile and schedule in place of the dispatcher's.
    """
    window = _sides(window)
    q_factor, q_scale = number_or_array(q_scale)
    k_factor, k_scale = number_or_array(k_scale)
    v_factor, v_scale = number_or_array(v_scale)
    seed, seeds = _counter(seed, dropout)
    offset, offsets = _counter(offset, dropout)
    return run("attention", locals())


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    cu_seqlens_q: Array,
    seqlens_k: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    positions: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    kv_indptr: Array | None = None,
    indices: Array | None = None,
    q_scale: Array | float | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    k_token_scale: Array | None = None,
    v_token_scale: Array | None = None,
    quantize_q: bool = False,
    return_lse: bool = False,
    out_dtype: Any = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """`attention` over a paged cache, for any mix of prefill and decode.

    A slot that no query of its sequence sees never affects the output, even if it holds NaN. Keys
    are hidden if they are past the block table, or in a page that the cache lacks, such as -1.

    Args:
        q: [tokens, heads, dim].
        k_cache: [pages, page_size, kv_heads, dim], of q's type, or an 8-bit float for a 16-bit q.
        v_cache: likewise, with a head size of its own.
        block_table: [batch, pages of a sequence] integers, or flat with `kv_indptr`.
        cu_seqlens_q: [batch + 1] integers.
        seqlens_k: [batch] integers: the keys of each sequence, those of its queries among them.
        k: [tokens, kv_heads, dim]; likewise `v`. With them the call first does what `append_kv`
            does, and takes its keywords from `cos` to `norm_offset`. A step of decoding is then
            one launch. No sequence may see a slot that another writes in the same call.
        kv_indptr: [batch + 1] integers: where each sequence's pages start in a flat `block_table`,
            then where the last ends.
        indices: [tokens, n] integers: the positions of the only keys that each query sees and
            reads; -1 is none. `causal` and `window` still apply.
        k_scale: what the cache's keys are multiplied by: a number, or an array of one or kv_heads.
        v_scale: likewise for its values.
        k_token_scale: [pages, page_size, kv_heads or 1]: one more factor for each key of an 8-bit
            cache; likewise `v_token_scale`.
    """
    window = _sides(window)
    q_factor, q_scale = number_or_array(q_scale)
    k_factor, k_scale = number_or_array(k_scale)
    v_factor, v_scale = number_or_array(v_scale)
    if k is not None or v is not None:
        return run("append_attention", locals())
    arguments = dict(locals())
    for name in _OF_NEW_TOKENS:
        if (value := arguments.pop(name)) is not None and value is not False:
            raise TypeError(f"paged_attention: {name} acts on new tokens, so it needs k and v.")
    return run("paged_attention", arguments)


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
    key_ranges: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array = 0,
    offset: int | Array = 0,
    dlse: Array | None = None,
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
        dlse: the gradient of `lse`, in float32, if anything was computed from that.
        deterministic: give the same bits on every run, which on Hopper is slower.
        dq: where that gradient goes; likewise `dk` and `dv`.
    """
    window = _sides(window)
    seed, seeds = _counter(seed, dropout)
    offset, offsets = _counter(offset, dropout)
    return run("attention_backward", locals())


def attention_bias_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    of: str = "bias",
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
    key_ranges: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array = 0,
    offset: int | Array = 0,
    dlse: Array | None = None,
    gradient: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """The gradient of `attention`'s bias, in the bias's own shape and type.

    It is summed over the axes that the bias is broadcast along, in a fixed order, and no larger
    tensor of scores is stored. The other arguments are those of `attention_backward`.

    Args:
        of: "bias", or "alibi_slopes" or "sinks" for the gradient of that argument.
        gradient: where it goes.
    """
    window = _sides(window)
    seed, seeds = _counter(seed, dropout)
    offset, offsets = _counter(offset, dropout)
    return run("attention_bias_backward", locals())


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
    positions: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
    kv_indptr: Array | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    k_token_scale: Array | None = None,
    v_token_scale: Array | None = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """Writes new tokens to the last slots of their sequences. Gives `q` rotated, or else None.

    The table and lengths are those of the `paged_attention` call that follows, so `seqlens_k`
    counts the new tokens. A token is dropped if it is past the block table, or if the cache lacks
    its page.

    Args:
        k: [tokens, kv_heads, dim]; likewise `v`.
        q: [tokens, heads, dim], to be normalised and rotated as the keys are.
        cos: [positions, pairs]; with `sin`, it rotates the first 2 * pairs elements of each key.
            Those are NaN for a position outside the tables.
        interleaved: whether a pair is two neighbours, and not one element from each half.
        positions: [tokens] integers: each token's row of `cos` and `sin`. By default that is its
            place in its sequence.
        q_norm: [dim]: the weight of an RMS norm of each head of `q`, which comes before any
            rotation; likewise `k_norm`.
        norm_eps: is added to the mean of the squares; by default 1e-6.
        norm_offset: is added to both weights in float32, as Gemma adds 1.
        k_scale: keys are divided by it, and an 8-bit cache saturates; likewise `v_scale`.
        k_token_scale: [pages, page_size, kv_heads] in float32. Each new key of an 8-bit cache gets
            a scale of its own, which is written here; likewise `v_token_scale`.
    """
    k_factor, k_scale = number_or_array(k_scale)
    v_factor, v_scale = number_or_array(v_scale)
    return run("append_kv", locals())


def write_kv(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    q: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    positions: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    k_token_scale: Array | None = None,
    v_token_scale: Array | None = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """Writes each token's key and value to its slot of a paged cache.

    The keywords and the result are `append_kv`'s, but a token's position is by default its index.

    Args:
        k: [tokens, kv_heads, dim], float16, bfloat16 or float32.
        v: likewise, with a head size of its own; or None, with `v_cache`, if there is one cache.
        k_cache: [pages, page_size, kv_heads, dim], of k's type or an 8-bit float.
        slots: [tokens] integers, each page * page_size + the row within the page. A token is
            skipped if its slot is negative or past the cache. No two may name the same slot.
    """
    k_factor, k_scale = number_or_array(k_scale)
    v_factor, v_scale = number_or_array(v_scale)
    return run("write_kv", locals())


def merge_attention(
    outs: Array,
    lses: Array,
    *,
    out_dtype: Any = None,
    out: Array | None = None,
    lse: Array | None = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(out, lse) of attention over all the keys, from those over sets of them that share no key.

    A part whose lse is infinite saw no key, and its output may hold anything, even NaN.

    Args:
        outs: [parts, tokens, heads, dim] or [parts, batch, seq, heads, dim], in float16, bfloat16
            or float32.
        lses: [parts, heads, tokens] or [parts, batch, heads, seq], in float32.
        out_dtype: by default that of `outs`.
    """
    return run("merge_attention", locals())


def _counter(value: Any, dropout: float) -> tuple[Any, Any]:
    """(option, tensor) for a seed or an offset. Without dropout a number is of no account."""
    number, array = number_or_array(as_signed(value))
    return number if dropout else None, array


def _sides(window: Any) -> Any:
    if isinstance(window, (tuple, list)):
        return [-1 if side is None else side for side in window]
    return window
