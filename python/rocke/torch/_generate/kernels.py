"""The bookkeeping of a step, on the device. Each row is a sequence."""

import math

import rocke.lang as rk

_ROWS = 64


@rk.kernel
def ban_tokens(
    logits: rk.Tensor2, banned: rk.Tensor1, until: rk.Tensor1, counts: rk.Tensor1
) -> None:
    """No row draws banned[i] before it has drawn until[i] tokens."""
    for row, first in rk.tiles((logits.shape[0], banned.shape[0]), (1, _ROWS)):
        applies = counts[row] < until.load(first, _ROWS)
        tokens = rk.where(applies, banned.load(first, _ROWS), -1)
        logits[row, tokens] = rk.full(_ROWS, -math.inf).to(logits.dtype)


@rk.kernel
def advance(
    sampled: rk.Tensor1,
    stops: rk.Tensor1,
    drawn: rk.Tensor2,
    ids: rk.Tensor1,
    positions: rk.Tensor1,
    lengths: rk.Tensor1,
    counts: rk.Tensor1,
    stopped: rk.Tensor1,
    due: rk.Tensor1 | None = None,
) -> None:
    """Records each row's new token in drawn[count, row], and makes it the next step's input.

    A row that has stopped starts afresh at every step, so it needs no more pages and reads no keys.
    With `due`, only the rows that are marked there advance.
    """
    for first in rk.tiles(sampled.shape, _ROWS):
        rows = first + rk.arange(_ROWS)
        if due is not None:
            rows = rk.where(due.load(first, _ROWS) != 0, rows, -1)
        token, count = sampled.load(first, _ROWS).to(rk.i32), counts.load(first, _ROWS)
        position, over = lengths.load(first, _ROWS), stopped.load(first, _ROWS) != 0
        for i in range(stops.shape[0]):
            over = over | (token == stops[i])
        position = rk.where(over, 0, position)
        drawn[count, rows] = token
        ids[rows] = token.to(ids.dtype)
        positions[rows] = position.to(positions.dtype)
        lengths[rows] = position + 1
        counts[rows] = count + 1
        stopped[rows] = over.to(stopped.dtype)
