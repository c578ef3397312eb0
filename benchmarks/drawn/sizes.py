"""Draws from a seed."""

import math
import random
from typing import Any


class Sizes:
    """Sizes are uniform in their logarithm."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def size(self, low: int, high: int, multiple: int = 1) -> int:
        return max(round(low * math.pow(high / low, self.random.random()) / multiple), 1) * multiple


def is_tuned(problem: Any, arch: str) -> bool:
    """Whether a tuning store holds it, so that a draw leaves it out."""
    return bool(problem.plan(arch).explanation.startswith("the fastest in tuning"))
