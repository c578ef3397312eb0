"""List a target's matrix atoms, or show which lane holds which element of one."""

import argparse
from pathlib import Path
from typing import Any

from rocke.cli import flags, output
from rocke.core.arch import ArchTarget, MmaOp
from rocke.layout import Layout

_AXES = {"a": "[m, k]", "b": "[n, k]", "c": "[m, n]"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arch(parser)
    parser.add_argument("name", nargs="?", metavar="NAME", help="an op of the list, or MxNxK")
    parser.add_argument("--svg", metavar="FOLDER", help="draw the atom there: a.svg, b.svg, c.svg")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> int:
    atoms = ArchTarget.from_gfx(options.arch).atoms
    if options.name is not None:
        wanted = options.name.lower().removeprefix("v_")
        atoms = [atom for atom in atoms if wanted in (atom.op_id, _shape(atom))][:1]
        if not atoms:
            options.usage_error(
                f"{options.arch} has no atom {options.name!r}; leave it out for a list"
            )
    elif options.svg:
        options.usage_error("--svg draws one atom, so it needs a NAME")

    if options.svg:
        Path(options.svg).mkdir(parents=True, exist_ok=True)
        for name, layout in _layouts(atoms[0]).items():
            output.write_file(Path(options.svg, f"{name}.svg"), layout.svg().encode())
    if options.json:
        print(output.to_json({"arch": options.arch, "atoms": [_report(atom) for atom in atoms]}))
        return 0
    output.print_rows((atom.op_id, _summary(atom)) for atom in atoms)
    if options.name is not None and not options.svg:
        for name, layout in _layouts(atoms[0]).items():
            print(f"\n{name}{_AXES[name]}, {layout}")
    return 0


def _shape(atom: MmaOp) -> str:
    return f"{atom.m}x{atom.n}x{atom.k}"


def _summary(atom: MmaOp) -> str:
    return f"{_shape(atom):10} {atom.input} to {atom.accumulator}, {atom.threads} threads"


def _layouts(atom: MmaOp) -> dict[str, Layout]:
    return {name: layout for name in _AXES if (layout := getattr(atom, name)) is not None}


def _report(atom: MmaOp) -> dict[str, Any]:
    digits = {k: {"threads": v.threads, "slots": v.slots} for k, v in _layouts(atom).items()}
    return vars(atom) | digits
