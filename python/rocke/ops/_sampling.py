"""From logits to tokens: penalties, sampling, the largest elements and running sums."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, as_signed, number_or_array, run


def sample(
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
    min_p: float | Array | None = None,
    seed: int | Array = 0,
    offset: int | Array = 0,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """An int32 token for each row of `logits`, which is [rows, vocabulary].

    Each keyword is a number, or an array with one entry or with one for each row. The filters apply
    in this order, as in Transformers. The token is valid whatever the logits and the arrays hold.

    Args:
        temperature: divides the logits. At 0 the first of the largest is taken.
        top_k: keeps the k largest logits and their equals. 0 or -1 keeps all.
        top_p: keeps the fewest of the best tokens whose probability reaches it.
        min_p: keeps the tokens that have at least this share of the best one's probability.
        seed, offset: a token is a function of its row's logits and keywords and, where all rows
            have one seed, of the row's index. Add one to `offset` for each new token.
    """
    temperature, temperatures = number_or_array(temperature)
    top_k, top_ks = number_or_array(top_k)
    top_p, top_ps = number_or_array(top_p)
    min_p, min_ps = number_or_array(min_p)
    seed, seeds = number_or_array(as_signed(seed))
    offset, offsets = number_or_array(as_signed(offset))
    return run("sample", locals())


def penalize(
    logits: Array,
    tokens: Array,
    *,
    prompt: Array | None = None,
    repetition: float | Array = 1.0,
    presence: float | Array = 0.0,
    frequency: float | Array = 0.0,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """`logits`, [rows, vocabulary], with penalties for the tokens that each row already has.

    Each penalty is a number, or an array with one entry or with one for each row. They apply in
    this order. With `out=logits`, only the logits near those that change are read and written.

    Args:
        tokens, prompt: [rows, any length], the ids that were generated and those that were given.
            An id outside the vocabulary, such as -1, is skipped.
        repetition: divides the logit of a token that is in either, or multiplies a negative one.
        frequency: is subtracted for each time that a token is in `tokens`.
        presence: is subtracted once if it is.
    """
    repetition, repetitions = number_or_array(repetition)
    presence, presences = number_or_array(presence)
    frequency, frequencies = number_or_array(frequency)
    return run("penalize", locals())


def topk(x: Array, k: int, **how: Unpack[Launch]) -> tuple[Array, Array]:
    """(values, indices): the k largest along the last axis, largest first. Indices are int64.

    Of equal elements the first comes first, and NaN is above every number, as in `argmax`.
    """
    return run("topk", locals())


def cumsum(
    x: Array,
    axis: int = -1,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Array:
    """Running sums along an axis.

    Floats are summed in float32 or float64, and keep their type; those of 8 bits give float32. As
    in NumPy, integers and bools give 64-bit integers. Sums wrap around in a narrower `out_dtype`.
    """
    if axis is None:
        raise TypeError("cumsum: axis is one axis, not None. For all elements, flatten x first.")
    return run("cumsum", locals())
