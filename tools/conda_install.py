"""Installs conda-forge packages on a machine that has neither root nor conda.

usage: conda_install.py PREFIX SPEC...
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(prefix: Path, specs: list[str]) -> None:
    # An installation removes whatever it is not given, so earlier requests are asked for again.
    history = prefix / "rocke-requests.txt"
    specs = sorted({*specs, *(history.read_text().split() if history.exists() else ())})
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())
    history.write_text("\n".join(specs))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's threads can outlive the interpreter, and abort it while it shuts down.
    os._exit(0)
