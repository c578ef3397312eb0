"""A mask of Transformers in the kernels' terms: a window, ranges of keys, or packed sequences.

This is worked out once for each mask, with at most a few waits for the device, and never for a
layer. Where the host may not wait, as under torch.compile, it is only what holds for any values.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Window = tuple[int | None, int | None]

BLOCK = 128  # of attention's block_mask
_ALL, _CAUSAL = (None, None), (None, 0)


class Structure(NamedTuple):
    """Together, these hide just what the mask does. The last query is at the last key."""

    window: Window = _ALL
    keys: int | None = None  # any after so many are the empty end of a static cache
    key_ranges: Tensor | None = None
    bias: Tensor | None = None  # [batch, 1, 1, keys], for padding that may have holes
    starts: Tensor | None = None  # of the sequences, with the rows of the batch end to end
    block_mask: Tensor | None = None
    dense: bool = False  # the mask itself is still needed, and the rest only skips tiles


def find_structure(
    mask: Tensor, how: dict[str, Any], masking: Any, waits: bool, empty_rows: bool
) -> Structure | None:
    """The structure of booleans [batch, 1, queries, keys], which `how` asked Transformers for.

    Args:
        masking: Transformers' module of mask functions.
        waits: whether the host may read the device's values.
        empty_rows: whether a query that sees no key may give zeros.
    """
    _, heads, queries, keys = mask.shape
    if heads != 1 or mask.numel() == 0:
        return None
    padding = masking.prepare_padding_mask(how.get("attention_mask"), keys, how.get("kv_offset", 0))
    if padding is not None:
        padding = padding[:, how.get("kv_offset", 0) :][:, :keys].bool()
    first = how.get("q_offset", 0) - how.get("kv_offset", 0)  # the first query's place
    if isinstance(first, Tensor):
        first = int(first) if waits and queries > 1 and first.numel() == 1 else None
    window = _stated_window(how, masking, waits)
    found = None if window is None else _place(window, first, queries, keys)
    if found is None and queries == 1:
        found, padding = Structure(), mask[:, 0, 0]
    elif found is None and waits and first is not None:
        found = _compare(mask, padding, first, how.get("local_size"))
    if found is None:
        return _blocks(mask) if empty_rows else None
    if padding is None:
        return found
    padding = padding[:, : found.keys].expand(mask.shape[0], -1)
    return _with_padding(found, mask, padding, waits, empty_rows)


def _stated_window(how: dict[str, Any], masking: Any, waits: bool) -> Window | None:
    function = how.get("mask_function", masking.causal_mask_function)
    if function is masking.causal_mask_function:
        return _CAUSAL
    if function is masking.bidirectional_mask_function:
        return _ALL
    # Transformers allows a skip only if nothing is laid over the window. Looking is surer.
    size, config = how.get("local_size"), how.get("config")
    if waits or size is None or getattr(config, "attention_chunk_size", None):
        return None
    if size != getattr(config, "sliding_window", None):
        return None
    if how.get("allow_is_causal_skip"):
        return size - 1, 0
    return (size, size) if how.get("allow_is_bidirectional_skip") else None


def _place(window: Window, first: int | None, queries: int, keys: int) -> Structure | None:
    if window == _ALL:
        return Structure()
    if first is None or first < 0:
        return None
    if first + queries == keys:
        return Structure(window)
    # For one query, a number that grows with each step would have a graph compiled for each.
    cut = window[1] == 0 and first + queries < keys and queries > 1
    return Structure(window, first + queries) if cut else None


def _compare(
    mask: Tensor, padding: Tensor | None, first: int, size: int | None
) -> Structure | None:
    """Tries the usual windows, each with the cuts between packed sequences that the mask shows."""
    batch, _, queries, keys = mask.shape
    seen = None if padding is None else padding[:, None, None]
    starts = None
    if padding is None and queries == keys:
        begins = functional.pad(~mask[:, 0].diagonal(-1, 1, 2), (1, 0), value=True)
        if len(places := begins.flatten().nonzero()[:, 0]) > batch:
            starts = functional.pad(places, (0, 1), value=batch * queries).int()
            sequence = begins.cumsum(-1)[:, None]
            seen = sequence[..., None] == sequence[..., None, :]
    for window in (_CAUSAL, _ALL) if size is None else ((size - 1, 0), (size, size)):
        found = _place(window, first, queries, keys)
        if found is not None:
            wanted = band(window, first, queries, keys, mask.device)
            if torch.equal(mask, (wanted if seen is None else wanted & seen).expand_as(mask)):
                return found._replace(starts=starts)
    return None


def band(window: Window, first: int, queries: int, keys: int, device: Any) -> Tensor:
    """The window as booleans [queries, keys], with the first query at the key `first`."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    left, right = window
    seen = seen if left is None else seen.triu(first - left)
    return seen if right is None else seen.tril(first + right)


def _with_padding(
    found: Structure, mask: Tensor, padding: Tensor, waits: bool, empty_rows: bool
) -> Structure | None:
    keys, ranges = padding.shape[1], _ranges(padding)
    whole, unbroken = False, False
    if waits:
        counts = padding.sum(1)
        facts = [(counts == keys).all(), (counts == ranges.diff()[:, 0].clamp(min=0)).all()]
        facts += [] if empty_rows else [mask.any(-1).all()]
        whole, unbroken, *filled = torch.stack(facts).tolist()
        empty_rows = all(filled)
    if whole or not empty_rows:
        return found if whole else None
    bias = None if unbroken else padding[:, None, None].clone()
    return found._replace(key_ranges=ranges, bias=bias)


def _ranges(seen: Tensor) -> Tensor:
    """Each row's first true place, and the one after its last."""
    keys = seen.shape[1]
    places = torch.arange(keys, dtype=torch.int32, device=seen.device)
    return torch.stack([places.where(seen, keys).amin(1), (places + 1).where(seen, 0).amax(1)], 1)


def for_any_padding(found: Structure, mask: Tensor) -> Structure:
    """For a graph that is given a mask, which may hold other padding when the graph runs again."""
    if mask.shape[2] == 1:
        row = mask[:, 0, 0]
        seen = row if row.dtype == torch.bool else row > torch.finfo(row.dtype).min
        return Structure(key_ranges=_ranges(seen), dense=True)
    if found.key_ranges is None and found.starts is None and not found.dense:
        return found
    return Structure(found.window if found.keys is None else _ALL, dense=True)


def _blocks(mask: Tensor) -> Structure | None:
    queries, keys = mask.shape[2:]
    if min(queries, keys) < 4 * BLOCK:
        return None
    whole = functional.pad(mask, (0, -keys % BLOCK, 0, -queries % BLOCK))
    blocks = whole.unflatten(3, (-1, BLOCK)).any(4).unflatten(2, (-1, BLOCK)).any(3)
    return Structure(block_mask=blocks, dense=True)
