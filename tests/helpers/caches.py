"""Random paged caches, and the check of attention over one."""

import numpy as np

from helpers.arrays import nans, normal, only_wrote_inside
from helpers.attention import starts
from rocke import ops, reference


def random_cache(random, lengths, page_size, kv_heads, dims, dtype):
    """Two caches and a table. Pages are shuffled, and every unused slot is NaN."""
    each = max(-(-max(lengths) // page_size), 1)
    table = random.permutation(len(lengths) * each).reshape(-1, each).astype(np.int32)
    caches = [np.full((table.size, page_size, kv_heads, dim), np.nan, dtype) for dim in dims]
    for pages, length in zip(table, lengths):
        entries, slots = np.divmod(np.arange(length), page_size)
        for cache in caches:
            cache[pages[entries], slots] = normal(random, (length, *cache.shape[2:]), dtype)
        pages[-(-length // page_size) :] = -1
    return *caches, table


def flattened(table):
    """The pages of a table in one list, and where each row's start."""
    return table[table >= 0], starts((table >= 0).sum(1))


def check_paged(device, q, cache, config=None, half=None, **options):
    out = nans((*q.shape[:2], cache[1].shape[3]), half or q.dtype)
    _, lse = ops.paged_attention(
        q, *cache, out=out, return_lse=True, config=config, device=device, **options
    )
    assert reference.paged_attention_error(out, q, *cache, lse=lse, **options) <= 1, config
    result = out.copy()
    assert only_wrote_inside(out)
    return result
