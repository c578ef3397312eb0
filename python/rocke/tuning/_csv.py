"""Problems from a table, as people and spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any

from rocke import _native
from rocke._files import shown
from rocke._lazy import load
from rocke.catalogue import Problem, kind_of, kinds, problem
from rocke.tuning import _aiter
from rocke.tuning._cells import is_numeric, value_of

_MOST_BYTES = 16 << 20
_TOP_LINES = 200
_DELIMITERS = ",;\t|"
_LABELS = ("name", "label", "model", "layer", "id", "index")
_NOTES = ("note", "notes", "comment", "comments", "remark", "remarks", "description")
_REMARKS = (*_LABELS, *_NOTES, "count")
_TOTAL = re.compile(r"(.* )?(sub-?)?totals?( \(.*\))?:?", re.IGNORECASE)
_SUMMARY = re.compile(r"(totals?|sum|average|mean)\b.*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,\s]*(e[-+]?\d+)?", re.IGNORECASE)


def read_problems(
    path: str | os.PathLike[str], op: str, /, *, arch: str | None = None, **defaults: Any
) -> list[Problem]:
    """A problem for each distinct row. Columns are the op's flags; `defaults` fill empty cells.

    `arch` matters to those tables of AITER's that mean the target's own 8-bit float.
    """
    defaults = kind_of(op).read(defaults)
    arch = arch and _native.canonical_arch(arch)
    path = Path(os.fsdecode(path))
    lines = io.StringIO(_text_of(path), newline="").readlines()
    header = _find_header(lines)
    _check_kind(path, op, header, lines)
    problems, line = [], 0
    try:
        for line, cells in _rows(lines[: header.start], header.delimiter):  # noqa: B007
            _check_title(cells)
        line = header.start + 1
        header.check(op)
        for line, cells in _rows(lines, header.delimiter, header.end, strict=True):  # noqa: B007
            if given := header.given(cells):
                chosen, row = _typed(op, given, header.delimiter)
                flags = defaults if chosen == op else {}
                if chosen == "gemm":
                    row = _aiter.gemm_flags(path.name, row, flags, arch)
                problems.append(problem(chosen, **flags | row))
    except csv.Error as error:
        raise ValueError(f"{shown(path)}, {error}") from None
    except ValueError as error:
        raise ValueError(f"{shown(path)}, line {line}: {error}") from None
    if not problems:
        missing = "rows under its header" if header.names else "a header, such as m,n,k, and rows"
        raise ValueError(f"{shown(path)} has no problems. It needs {missing}.")
    return list(dict.fromkeys(problems))


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{shown(path)} has over {_MOST_BYTES} bytes, which is the limit.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{shown(path)} is a workbook. Save it as CSV.")
    decoded = load("bs4").UnicodeDammit(data or b"\n", user_encodings=["utf-8", "cp1252"])
    text: str = decoded.unicode_markup
    if "\0" in text:
        raise ValueError(f"{shown(path)} is not text: it has zero bytes. Save it as CSV in UTF-8.")
    return text


def _rows(
    lines: list[str], delimiter: str, start: int = 0, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the number of its last line."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip("\ufeff\u200b\x1a").strip() for cell in row]):
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise csv.Error(f"line {start + reader.line_num}: {error}") from None


@cache
def _types(op: str) -> dict[str, str]:
    """The columns that a row of this op may fill, and the text of each one's type."""
    types = {each.name: str(each.type) for each in kind_of(op).fields()} | {"op": ""}
    return types | dict.fromkeys(_aiter.COLUMNS, "") | _aiter.TYPES if op == "gemm" else types


@cache
def _columns() -> dict[str, str]:
    return {name: kind for op in kinds() for name, kind in _types(op).items()}


@cache
def _spellings() -> dict[str, str]:
    return {name.replace("_", ""): name for name in _columns()}


def _name(cell: str) -> str:
    """Head Dim, --head-dim and headDim are all head_dim."""
    name = re.sub(r'[\s"-]+', "_", cell.lower()).strip("_")
    if re.fullmatch(r"unnamed:_\d+", name):  # as pandas calls a column with no name
        return ""
    return _spellings().get(name.lstrip("#").replace("_", ""), name)


def _is_flag(name: str) -> bool:
    return name not in ("", *_REMARKS) and name[0] != "#"


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    start: int  # the index of its first line
    end: int  # and of the line after it

    @property
    def known(self) -> int:
        return sum(name in _columns() or name in _REMARKS for name in self.names)

    def check(self, op: str) -> None:
        aliases = _aiter.COLUMNS if op == "gemm" else {}
        flags = [aliases.get(name, name) for name in self.names if _is_flag(name)]
        for name in flags:
            if flags.count(name) > 1:
                raise ValueError(f"there are two columns {name!r}.")

    def given(self, cells: list[str]) -> dict[str, str]:
        """A row's flags. A title, a comment, a total and the header over again have none."""
        if self._is_no_problem(cells):
            return {}
        if any(cells[len(self.names) :]):
            raise ValueError(f"it has more cells than the header's {len(self.names)}.")
        # A column with no name is a data frame's index, but only before those that have one.
        columns = dropwhile(lambda column: not column[0], zip(self.names, cells))
        if any(cell and not name for name, cell in columns):
            raise ValueError("it has a cell in a column with no name.")
        given = {name: cell for name, cell in zip(self.names, cells) if cell and _is_flag(name)}
        if given and (missing := list(filter(_is_flag, self.names[len(cells) :]))):
            raise ValueError(
                f"it is cut short: there is no cell for {', '.join(missing)}. An empty cell "
                f"needs its {self.delimiter!r} too."
            )
        for pair in pairwise(cells if self.delimiter == "," else ()):
            if re.fullmatch(r"[1-9]\d{0,2},0\d\d", number := ",".join(pair)):
                raise ValueError(f"{number} is two cells. Write it in quotes, or with no comma.")
        return given

    def _is_no_problem(self, cells: list[str]) -> bool:
        filled = [(name, cell) for name, cell in zip(self.names, cells) if cell]
        if not filled:
            return False
        if all(name == _name(cell) for name, cell in filled) and len(filled) == self.width:
            return True
        name, first = filled[0]
        labels = [first, *(cell for name, cell in filled if name in _LABELS)]
        if any(map(_TOTAL.fullmatch, labels)):
            return True
        if re.match(r"#(\s|\d|$)|```", first):  # not #REF!, nor a label such as #3
            return _is_flag(name)
        numeric = is_numeric(_columns().get(name, ""))
        if numeric and _SUMMARY.fullmatch(first):
            return True
        alone = sum(map(bool, cells)) == 1 and first == cells[0] and self.width > 1
        return alone and first[0].isalpha() and (numeric or (" " in first and name != "config"))

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def _find_header(lines: list[str]) -> _Header:
    """Above the first numbers under any row that names a flag, the row that names the most."""
    stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0]) if lines else None
    found = []
    for delimiter in stated[1] if stated else _DELIMITERS:
        best: _Header | None = None
        for end, cells in _rows([line[:4096] for line in lines[:_TOP_LINES]], delimiter):
            names = [_name(cell) for cell in cells]
            if any(map(_NUMBER.fullmatch, cells)):
                if best:
                    break
            elif not _columns().keys().isdisjoint(names):
                start = end - 1 - sum(cell.count("\n") for cell in cells)
                header = _Header(names, delimiter, start, end)
                # Of two that name as many, the second is a row, unless the first is a comment.
                if not best or header.known + lines[best.start].startswith("#") > best.known:
                    best = header
        found += [best] if best else []
    if found:
        return max(found, key=lambda header: (header.known, len(header.names)))
    delimiter = max(_DELIMITERS, key="".join(lines[:_TOP_LINES]).count)
    return _Header([], delimiter, len(lines), len(lines))


def _check_kind(path: Path, op: str, header: _Header, lines: list[str]) -> None:
    """A table with one wrong column has a slip, which its rows report. This is about the others."""
    names = list(filter(_is_flag, header.names))
    if not header.names:
        _, names = next(_rows([line[:4096] for line in lines[:1]], header.delimiter), (0, []))
        if all(map(_NUMBER.fullmatch, filter(None, names))):
            return
    foreign = [name for name in names if name not in _types(op)]
    if "op" in names or (header.names and 2 * len(foreign) <= len(names)):
        return
    others = [other for other in kinds() if _types(other).keys() >= set(names)]
    advice = f" They are flags of {others[0]}." if others else ""
    flags = [each.name for each in kind_of(op).fields()]
    raise ValueError(
        f"{shown(path)} is not a table of {op} problems: it has the columns "
        f"{shown(', '.join(names))[:300]}.{advice} Those of {op} are {', '.join(flags)}."
    )


def _check_title(cells: list[str]) -> None:
    filled = list(filter(None, cells))
    if len(filled) > 1 and all(map(_NUMBER.fullmatch, filled)):
        raise ValueError("the first row must name the columns, such as m,n,k.")
    if len(filled) == 2 and filled[0][0] != "#" and _name(filled[0].rstrip(":")) in _columns():
        raise ValueError(f"{filled[0]} is above the header. Make it a column, or give its flag.")


def _typed(op: str, given: dict[str, str], delimiter: str) -> tuple[str, dict[str, Any]]:
    """The row's op, and its values."""
    chosen = given.pop("op", op).lower()
    types = _types(chosen)
    return chosen, {
        name: value_of(name, types.get(name, ""), cell, delimiter) for name, cell in given.items()
    }
