"""Reads the times that AMD published in a checkout of AITER."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from aiter_kernels.attention_problem import Attention, Mask
from aiter_kernels.case import read_table

UNITS = {"gfx942": 304, "gfx950": 256}  # the MI300X and the MI355X
_PASSES = ("forward", "backward, 16", "backward, 32")


def tuned_gemms(checkout: Path) -> Iterator[dict[str, str]]:
    """The rows of the tuner's tables that have a kernel's name and a time."""
    for table in sorted((checkout / "aiter/configs").rglob("*_tuned_gemm*.csv")):
        for row in read_table(table):
            if row.get("kernelName") and float(row.get("us") or 0) > 0:
                yield row


def attention_times(checkout: Path, which: str) -> Iterator[tuple[str, int, Attention, float]]:
    """The target, its units, the problem and the seconds of one of the passes.

    The table has TFLOP/s, and counts a causal problem as half of a full one.
    """
    lines = (checkout / "op_tests/cpp/mha/README.md").read_text(encoding="utf-8").splitlines()
    for line in lines:
        cells = [cell.strip() for cell in line.strip("| ").split("|")]
        if len(cells) != 13 or not cells[0].isdigit():
            continue
        batch, heads, kv_heads, queries, keys, dim, causal = map(int, cells[:7])
        mask = Mask.TOP_LEFT if causal else Mask.NONE
        p = Attention((queries,) * batch, (keys,) * batch, heads, kv_heads, dim, dim, mask)
        products = 2 if which == "forward" else 5
        flops = products * 2 * batch * heads * queries * keys * dim / (1 + causal)
        for (name, card), rate in zip(product(_PASSES, UNITS.items()), cells[7:]):
            if name == which:
                yield *card, p, flops / float(rate) / 1e12
