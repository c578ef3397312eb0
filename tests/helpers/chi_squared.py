"""Pearson's test of counts against probabilities."""

import numpy as np


def fits(counts, chances):
    """False for about one in 3000 honest samples, and if something impossible was counted."""
    if counts[chances == 0].any():
        return False
    order = np.argsort(chances)[::-1][: np.count_nonzero(chances)]
    expected = chances[order] * counts.sum()
    # Rare outcomes share cells, so that each cell expects about ten or more.
    cells = np.unique(np.cumsum(expected[::-1])[::-1] // 10, return_inverse=True)[1]
    cells = np.maximum(cells, min(cells.max(), 1 if expected[cells == 0].sum() < 5 else 0))
    seen, expected = (np.bincount(cells - cells.min(), each) for each in (counts[order], expected))
    degrees = max(len(seen) - 1, 1)
    # The cube root of chi-squared is close to normal (Wilson and Hilferty).
    root, variance = np.cbrt(((seen - expected) ** 2 / expected).sum() / degrees), 2 / 9 / degrees
    return bool(root < 1 - variance + 3.4 * np.sqrt(variance))
