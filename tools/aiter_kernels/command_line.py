"""What the scripts that take a checkout of AITER have in common."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from aiter_kernels.case import ARCHES


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkout", type=Path, help="a checkout of ROCm/aiter")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("-j", "--workers", type=int, default=cores, help="by default, one a core")
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str] | None) -> argparse.Namespace:
    options = parser.parse_args(words)
    for arch in ARCHES:
        if not (options.checkout / "hsa" / arch).is_dir():
            parser.error(f"{options.checkout} is no checkout of ROCm/aiter: it has no hsa/{arch}.")
    if options.workers < 1:
        parser.error(f"--workers takes 1 or more, but was given {options.workers}.")
    return options


@contextmanager
def whole_checkout() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing. This needs a whole checkout of AITER at e4048607.")
