"""Writes the type stub of IRBuilder's methods that come from the op table. The build runs it.

usage: builder_stub.py FILE
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from rocke.core._op_methods import BY_HAND, rows_by_method, signature_of


def stub() -> Iterator[str]:
    yield "# Written by the build from the op table."
    yield "from rocke.core._builder import Builder, Operand"
    yield "from rocke.core._values import Value"
    yield "from rocke.core.types import Type\n"
    yield "class TableOps(Builder):"
    for name, row in rows_by_method().items():
        if name not in BY_HAND:
            yield f"    def {name}{str(signature_of(row)).replace(chr(39), '')}:"
            yield f'        """{row.doc}"""'


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n".join(stub()) + "\n", encoding="utf-8")
