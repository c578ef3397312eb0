"""Finds the hazards in a checkout of ROCm/aiter, and compares them with the emulator's table.

It prints the rows for src/emulator/sanitizer/shipped_hazards.cpp, each with its count of code
objects, and exits with status 1 if the table differs. Nothing is run: both sides of each branch
are followed.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from aiter_kernels.checking import objects_of
from rocke import _native

Pair = tuple[str, str, str, str]  # the target, the rule, and the two instructions


def scan(files: Iterable[Path]) -> tuple[dict[Pair, int], dict[Pair, set[Path]]]:
    """The fewest wait states of each pair, and the files that have it."""
    fewest: dict[Pair, int] = {}
    seen_in = defaultdict(set)
    for file in files:
        for arch, rule, wait_states, first, second in _native.scan_hazards(file.read_bytes()):
            pair = arch, rule, first, second
            fewest[pair] = min(wait_states, fewest.get(pair, wait_states))
            seen_in[pair].add(file)
    return fewest, seen_in


def table() -> dict[Pair, int]:
    return {
        (arch, rule, first, second): wait_states
        for arch, rule, wait_states, firsts, seconds in _native.shipped_hazards()
        for first in firsts.split()
        for second in seconds.split()
    }


def rows(fewest: dict[Pair, int], seen_in: dict[Pair, set[Path]]) -> Iterator[str]:
    """Earlier instructions share a row if they have the same later ones."""
    later = defaultdict(list)
    for (arch, rule, first, second), wait_states in sorted(fewest.items()):
        later[arch, rule, wait_states, first].append(second)
    earlier = defaultdict(list)
    for (arch, rule, wait_states, first), each in later.items():
        earlier[arch, rule, wait_states, tuple(each)].append(first)
    for (arch, rule, wait_states, seconds), firsts in sorted(earlier.items()):
        files = {file for a in firsts for b in seconds for file in seen_in[arch, rule, a, b]}
        names = f'"{" ".join(firsts)}", "{" ".join(seconds)}"'
        yield f'{{"{arch}", {rule}, {wait_states}, {names}}},  // {len(files)}'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of ROCm/aiter")
    checkout = parser.parse_args().checkout
    if not (files := objects_of(checkout)):
        parser.error(f"{checkout} is no checkout of ROCm/aiter: it has no code objects in hsa/.")
    fewest, seen_in = scan(files)
    print(*rows(fewest, seen_in), sep="\n")
    hazardous = set().union(*seen_in.values())
    print(f"{len(hazardous)} of {len(files)} code objects have hazards, of {len(fewest)} pairs.")
    print("The table is the same." if fewest == table() else "The table differs.")
    return 0 if fewest == table() else 1


if __name__ == "__main__":
    sys.exit(main())
