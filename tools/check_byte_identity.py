"""Checks that every road from a spec to LLVM IR gives the same bytes, and that they are pinned.

For each registered family, target and flavor it compares the C++ engine, the Python engine, the C
ABI and a recipe replayed from its CBOR. A family's specs are those that the ops' samples plan.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import zip_longest
from pathlib import Path

from c_abi import engine
from rocke import _native, recipes
from rocke.core import python_engine
from rocke.core.arch import known_arches
from rocke.core.lower_llvm import LLVM_FLAVORS

GOLDEN = Path(__file__).resolve().parents[1] / "tests/recipe/golden_ir.json"
UPDATE = "tools/check_byte_identity.py --update"

Texts = list[str]  # by flavor


def by_cpp(family: str, spec: str, arch: str) -> Texts:
    kernel = _native.build_family(family, spec, arch)
    return [_native.lower_to_llvm(kernel, arch, flavor) for flavor in LLVM_FLAVORS]


def by_python(family: str, spec: str, arch: str) -> Texts:
    finished = recipes.FinishedKernel.of(_native.build_family(family, spec, arch))
    return [python_engine.lower_text(finished.text, arch, flavor) for flavor in LLVM_FLAVORS]


def _lower_in_c(kernel: int, arch: str) -> Texts:
    with engine().owning("kernel", kernel):
        return [engine().kernel_lower(kernel, arch, flavor).decode() for flavor in LLVM_FLAVORS]


def by_c_abi(family: str, spec: str, arch: str) -> Texts:
    return _lower_in_c(engine().kernel_from_spec(family, spec, arch), arch)


def by_recipe(family: str, spec: str, arch: str) -> Texts:
    file = recipes.Recipe.of_spec(family, spec, arch).to_cbor()
    with engine().owning("recipe", engine().recipe_read(file, len(file))) as recipe:
        return _lower_in_c(engine().recipe_replay(recipe, arch, None, 0), arch)


ROADS: dict[str, Callable[[str, str, str], Texts]] = {
    "the Python engine": by_python,
    "the C ABI": by_c_abi,
    "a replayed recipe": by_recipe,
}


@cache
def _planned(arch: str) -> list[tuple[str, str]]:
    steps = []
    for op in _native.operation_names():
        for sample in _native.operation(op).samples:
            with suppress(ValueError, TypeError):  # the target lacks what the sample needs
                steps += _native.plan_text(f"{op} {sample}", arch).specs
    return list(dict.fromkeys(steps))


def specs_of(family: str, arch: str) -> list[str]:
    """Those planned for this target, else one that it accepts of another's, or of the defaults."""
    if own := [spec for name, spec in _planned(arch) if name == family]:
        return own
    others = [spec for each in known_arches() for name, spec in _planned(each) if name == family]
    for spec in dict.fromkeys([*others, ""]):
        with suppress(ValueError, TypeError):
            _native.build_family(family, spec, arch)
            return [spec]
    return []


def _differences(family: str, spec: str, arch: str, wanted: Texts) -> Iterator[str]:
    for road, lower in ROADS.items():
        for flavor, cpp, other in zip(LLVM_FLAVORS, wanted, lower(family, spec, arch), strict=True):
            if cpp == other:
                continue
            lines = enumerate(zip_longest(cpp.split("\n"), other.split("\n")), 1)
            number, (left, right) = next((n, pair) for n, pair in lines if pair[0] != pair[1])
            yield (
                f'{family} "{spec}" on {arch}, {flavor}: {road} differs from the C++ engine at '
                f"line {number}.\n  C++:   {left}\n  other: {right}"
            )


def check_family(family: str, arches: list[str] | None = None) -> tuple[dict[str, str], list[str]]:
    """Its hash on each target that has it, and what is wrong."""
    hashes: dict[str, str] = {}
    faults: list[str] = []
    for arch in arches or known_arches():
        specs = specs_of(family, arch)
        digest = hashlib.sha256()
        for spec in specs:
            texts = by_cpp(family, spec, arch)
            digest.update("\0".join([*texts, ""]).encode())
            faults += _differences(family, spec, arch, texts)
        if specs:
            hashes[arch] = digest.hexdigest()[:16]
    if not hashes:
        faults.append(f"{family}: no op's sample reaches it. Add one to the op's `samples`.")
    return hashes, faults


def read_golden() -> dict[str, dict[str, str]]:
    golden: dict[str, dict[str, str]] = json.loads(GOLDEN.read_text())
    return golden


def drift(family: str, hashes: dict[str, str], pinned: dict[str, str]) -> list[str]:
    changed = [arch for arch in sorted({*hashes, *pinned}) if hashes.get(arch) != pinned.get(arch)]
    if not changed:
        return []
    return [f"{family}: its IR has changed on {', '.join(changed)}. If that is meant, run {UPDATE}"]


def main(words: list[str] | None = None) -> int:
    registered = _native.family_names()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=registered, metavar="FAMILY")
    parser.add_argument("--update", action="store_true", help="rewrite the golden hashes")
    options = parser.parse_args(words)
    golden = {name: pinned for name, pinned in read_golden().items() if name in registered}
    failed = False
    for family in options.only or registered:
        hashes, faults = check_family(family)
        if not options.update:
            faults += drift(family, hashes, golden.get(family, {}))
        golden[family] = hashes
        verdict = "FAILED" if faults else "ok    "
        print(f"{verdict} {family}: {len(hashes)} targets, {len(LLVM_FLAVORS)} flavors", flush=True)
        for fault in faults:
            print(fault, file=sys.stderr)
        failed |= bool(faults)
    if options.update and not failed:
        GOLDEN.write_text(json.dumps(golden, indent=1, sort_keys=True) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
