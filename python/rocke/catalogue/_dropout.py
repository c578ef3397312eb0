"""The weights that attention's dropout keeps; see src/kernels/attention/dropout.h."""

from typing import Any

import numpy as np

_WORD = np.uint64(2**32 - 1)


def _philox_rounds(counter: Any, key: tuple[int, int]) -> list[Any]:
    """The four words of Philox4x32 after each of its ten rounds."""
    c = [np.asarray(word, np.uint64) & _WORD for word in counter]
    after = []
    for done in range(10):
        first, second = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        keys = [np.uint64((k + done * by) % 2**32) for k, by in zip(key, (0x9E3779B9, 0xBB67AE85))]
        high = [product >> np.uint64(32) for product in (second, first)]
        c = [high[0] ^ c[1] ^ keys[0], second & _WORD, high[1] ^ c[3] ^ keys[1], first & _WORD]
        after.append(c)
    return after


def _words(numbers: Any, sequence: int) -> tuple[int, int]:
    numbers = np.ravel(numbers)
    high, low = divmod(int(numbers[sequence if len(numbers) > 1 else 0]) % 2**64, 2**32)
    return low, high


def kept_weights(
    shape: tuple[int, ...], sequence: int, dropout: float, seed: Any = 0, offset: Any = 0
) -> Any:
    """A boolean for each of a sequence's [heads, queries, keys]."""
    stream = _philox_rounds((*_words(offset, sequence), 0, 1), _words(seed, sequence))[-1]
    place = np.uint64(sequence if np.size(seed) == 1 else 0)
    head, query, key = (axis.astype(np.uint64) for axis in np.indices(shape, sparse=True))
    after = _philox_rounds(
        (key // 8, stream[0] + head, query & ~np.uint64(9), stream[1] + place), (0, 0)
    )
    bit = query % 2 + query // 8 % 2 * 2 + key % 8 * 4
    number = np.zeros(shape, np.uint64)
    for word in (*after[9], *after[6]):
        number = number * 2 + (~word >> bit) % 2
    return number * 2**32 + after[7][1] < min(int((1 - dropout) * 2**40 + 0.5), 2**40 - 1)
