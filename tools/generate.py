"""Writes the files that follow from the op table, the target table and the registry of ops.

usage: generate.py [--check]
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from rocke import _native
from rocke.core._op_methods import BY_HAND, python_name, rows_by_method
from rocke.core.op_table import OpRow, packaged_table
from support_table import support_table

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "Written by tools/generate.py from src/ir/ops.json."
WHOLE_WAVE = {"": "", "amdgpu": "; whole wave", "ptx": "; whole wave on sm_90a"}

PREFACE = f"""# Ops

<!-- {NOTICE} -->

Every op of the IR. [ir.md](ir.md) explains the signatures and effects. Each op but the first few is
a method of `IRBuilder`, which takes the operands, then the `#` attributes, then the result's type
where the operands leave it open. A star marks a method that takes more, or has rocKE's signature;
`b.op(name, ...)` writes any op as it is listed here.

| Op | Signature | Effect | Targets | Meaning |
|---|---|---|---|---|"""


def targets_of(row: OpRow) -> str:
    targets = _native.target_table()
    having = [t["gfx"] for t in targets if row.structural or row.lowerings_on(t["features"])]
    amd = [t["gfx"] for t in targets if "amdgpu" in t["features"]]
    return "all" if len(having) == len(targets) else "AMD" if having == amd else ", ".join(having)


def reference() -> Iterator[str]:
    yield PREFACE
    methods = rows_by_method()
    for row in packaged_table().values():
        own = python_name(row.name)
        names = [name for name in methods if methods[name] is row] or [row.name]
        star = "" if own not in BY_HAND else "\\*"
        shown = ", ".join([f"`{row.name}`{star}", *(f"`{name}`" for name in names[1:])])
        where = "".join(f"<br>{name}: `{types}`" for name, types in row.variables.items())
        effect = row.effect + WHOLE_WAVE[row.whole_wave]
        cells = (shown, f"`{row.signature}`{where}", effect, targets_of(row), row.doc)
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def targets() -> Iterator[str]:
    yield "[\n" + ",\n".join("  " + json.dumps(row) for row in _native.target_table()) + "\n]"


FILES = {
    "docs/ops.md": reference,
    "docs/support.md": support_table,
    "python/rocke/core/targets.json": targets,
}


def main(check: bool) -> int:
    stale = []
    for name, lines in FILES.items():
        path, text = ROOT / name, "\n".join(lines()) + "\n"
        if path.exists() and path.read_text(encoding="utf-8") == text:
            continue
        if check:
            stale.append(name)
        else:
            path.write_text(text, encoding="utf-8")
    if stale:
        print(f"Out of date: {', '.join(stale)}. Run tools/generate.py.", file=sys.stderr)
    return int(bool(stale))


if __name__ == "__main__":
    sys.exit(main("--check" in sys.argv[1:]))
