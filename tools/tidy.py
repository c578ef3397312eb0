"""Runs clang-tidy on the sources and tests that changed since they last passed."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The build's flags are GCC's, and libstdc++ 12 calls functions that it has itself deprecated.
COMMAND = [
    os.environ.get("CLANG_TIDY", "clang-tidy"),
    "--quiet",
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-unused-command-line-argument",
    "--extra-arg=-Wno-deprecated-declarations",
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def inputs_by_source(build: Path) -> dict[Path, list[Path]]:
    """What Ninja recorded that each source read, the source itself first."""
    found = {}
    for block in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        paths = [build / line.strip() for line in block.splitlines() if line.startswith(" ")]
        if paths:
            found[paths[0].resolve()] = paths
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder that is up to date")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    build = options.build.resolve()
    passed = build / "tidy"
    passed.mkdir(exist_ok=True)

    inputs = inputs_by_source(build)
    settings = output_of(*COMMAND, "--version").encode() + digest(ROOT / ".clang-tidy")
    pending = {}
    entries = json.loads((build / "compile_commands.json").read_text())
    for entry in entries:
        source = Path(entry["file"]).resolve()
        if "site-packages" in source.parts:  # nanobind's own
            continue
        if source not in inputs:
            sys.exit(f"{source} has not been built in {build}. Run make first.")
        contents = b"".join(map(digest, inputs[source]))
        stamp = passed / hashlib.sha256(settings + entry["command"].encode() + contents).hexdigest()
        if not stamp.exists():
            pending[source] = stamp

    def check(source: Path) -> bool:
        result = subprocess.run([*COMMAND, "-p", build, source], capture_output=True, text=True)
        if result.returncode == 0:
            pending[source].touch()
        else:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(options.jobs) as pool:
        failures = list(pool.map(check, pending)).count(False)
    print(f"clang-tidy: {len(pending)} files checked, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
