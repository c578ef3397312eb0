"""Paged and MLA decode beside AITER's assembly kernels, on gfx942 and gfx950. No GPU is needed.

Both sides are timed in the same model, with all their launches, on shuffled pages. AITER's paged
kernels never split a sequence, so they are given batches that fill the GPU. Its MLA kernels split
by AITER's own rule. Their second kernel is no code object, so a like one stands in for it.

The status is 1 if a geometric mean of our speed over AITER's is under 1.
"""

import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from drawn.report import Goal, Result, report

import rocke
import rocke.lang as rk
from rocke.devices import Device

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from aiter_kernels import command_line, mla, paged
from aiter_kernels.arrays import BF16, fp8_of, zeros
from aiter_kernels.case import ARCHES
from aiter_kernels.paged_batch import Decode, starts_of

UNITS = {"gfx942": 304, "gfx950": 256}
_PAGED_SIZES = [(32, 4096), (64, 1024), (128, 2048), (256, 512)]
_MLA_SIZES = [(1, 8192), (16, 2048), (64, 4096), (256, 1024)]
PROBLEMS = {
    "paged": [Decode(*size, 64, 8, 16) for size in _PAGED_SIZES],
    "paged-fp8": [Decode(*size, 64, 8, 16, fp8=True) for size in _PAGED_SIZES],
    "mla-16": [Decode(*size, 16, 1, 1) for size in _MLA_SIZES],
    "mla-128": [Decode(*size, 128, 1, 1) for size in _MLA_SIZES],
}


@dataclass(frozen=True)
class Row:
    arch: str
    kind: str
    decode: Decode

    @property
    def group(self) -> str:
        return f"{self.arch} {self.kind}"

    @property
    def latent(self) -> bool:
        return self.kind.startswith("mla")


@dataclass(frozen=True)
class Times:
    row: Row
    ours: list[float]  # of each launch
    theirs: list[float]
    config: str


@rk.kernel
def merge(outs: rk.Tensor4, lses: rk.Tensor3, out: rk.Tensor3) -> None:
    """As AITER's: a workgroup takes one head of one token, and goes through its splits."""
    for token, head in rk.tiles((out.shape[0], out.shape[1]), (1, 1)):
        top, total, sums = lses[0, token, head], 1.0, outs[0, token, head].load(0, 512)
        for split in range(1, outs.shape[0]):
            lse = lses[split, token, head]
            higher = rk.maximum(top, lse)
            kept, weight = rk.exp(top - higher), rk.exp(lse - higher)
            sums = sums * kept + outs[split, token, head].load(0, 512) * weight
            top, total = higher, total * kept + weight
        out[token, head].store(0, (sums / total).to(out.dtype))


def our_call(row: Row, config: str | None, device: Device) -> Callable[[], object]:
    decode, batch = row.decode, row.decode.batch
    dim = 576 if row.latent else 128
    shape = (sum(batch.page_counts), batch.page, decode.kv_heads, dim)
    cache_type = fp8_of(row.arch) if decode.fp8 else BF16
    q, k = zeros((decode.sequences, decode.heads, dim), BF16), zeros(shape, cache_type)
    v = k[..., :512] if row.latent else zeros(shape, cache_type)
    paging = batch.table, starts_of(batch.queries), np.array(batch.lengths, np.int32)
    return partial(rocke.ops.paged_attention, q, k, v, *paging, config=config, device=device)


def their_call(checkout: Path, row: Row, device: Device) -> None:
    if not row.latent:
        return paged.launch_unfilled(checkout, row.arch, row.decode, device)
    outs, lses = mla.launch_unfilled(checkout, row.arch, UNITS[row.arch], row.decode, device)
    if len(outs) > 1:
        merge(outs, lses, zeros(outs.shape[1:], BF16), device=device)


def merge_seconds(row: Row, config: str, device: Device) -> float:
    """Under balance=shares a kernel tells the merge what to join, and a modelled one tells nothing.

    So the merge is timed on as many parts, which the host splits.
    """
    shares = re.search(r"splits=(\d+) balance=shares", config)
    parts = -(-int(shares[1]) // row.decode.sequences) if shares else 1
    if parts == 1:
        return 0
    kernel = config if row.latent else "tile=16x32 pack=yes"
    call = our_call(row, f"{kernel} balance=no splits={min(parts, 256)}", device)
    return rocke.profile(call, partial=True)[-1].seconds


def compare(checkout: Path, config: str | None, row: Row) -> Times:
    device = rocke.open_emulator(row.arch, compute_units=UNITS[row.arch], threads=1)
    call = our_call(row, config, device)
    ours = rocke.profile(call, partial=True)
    theirs = rocke.profile(partial(their_call, checkout, row, device), partial=True)
    seconds = [[p.seconds for p in profiles] for profiles in (ours, theirs)]
    chosen = rocke.ops.explain(call).config
    merging = merge_seconds(row, chosen, device)
    if "one_launch=yes" in chosen:  # its last workgroups merge, in no more time than a launch
        seconds[0][-1] += merging
    else:
        seconds[0][-1] = max(seconds[0][-1], merging)
    return Times(row, seconds[0], seconds[1], chosen)


def main() -> int:
    parser = command_line.parser_for(__doc__)
    parser.add_argument("--arch", choices=ARCHES, action="append")
    parser.add_argument("--only", choices=PROBLEMS, action="append")
    parser.add_argument("--batch", type=int, action="append", help="only problems of this batch")
    parser.add_argument("--config", help="rocke's, in place of the dispatcher's")
    parser.add_argument("--plot", type=Path, help="an SVG, PNG or PDF file")
    options = command_line.parse(parser, None)
    rows = [
        Row(arch, kind, decode)
        for arch in options.arch or ARCHES
        for kind in options.only or PROBLEMS
        for decode in PROBLEMS[kind]
        if decode.sequences in (options.batch or [decode.sequences])
    ]

    print("Modelled times of each launch in µs: rocke's, and AITER's.")
    results = []
    with command_line.whole_checkout(), ProcessPoolExecutor(options.workers) as workers:
        for r in workers.map(partial(compare, options.checkout, options.config), rows):
            ours, theirs = (" + ".join(f"{t * 1e6:.1f}" for t in own) for own in (r.ours, r.theirs))
            line = f"{r.row.group:18}{r.row.decode!s:36}{ours:>22}{theirs:>16}  {r.config}"
            print(line, flush=True)
            results.append(r)

    ratios = [Result(r.row.group, str(r.row.decode), sum(r.ours), sum(r.theirs)) for r in results]
    met = report(ratios, {each.group: Goal(1) for each in ratios}, "modelled", options.plot)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
