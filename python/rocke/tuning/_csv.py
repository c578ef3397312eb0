"""Problems from a table, as spreadsheets save them."""

import codecs
import csv
import io
import os
import re
from dataclasses import fields
from decimal import Decimal, InvalidOperation
from functools import cache
from pathlib import Path
from typing import Any

from rocke.cli.families._problem import OpProblem
from rocke.tuning._problems import kind_of, kinds, problem

_MOST_BYTES = 16 << 20
_TOP_LINES = 50
_LABELS = ("name", "label", "model", "layer")
_REMARKS = (*_LABELS, "count", "note", "notes", "comment", "comments", "remark", "remarks")
_TOTALS = ("total", "totals", "grand total", "subtotal")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_problems(path: str | os.PathLike[str], op: str, /, **defaults: Any) -> list[OpProblem]:
    """A problem for each distinct row. Columns are the op's flags; `defaults` fill empty cells."""
    text, delimiter, skipped = _text_of(Path(path))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    header: list[str] = []
    problems = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or (cells[0].startswith("# ") and not header):
                continue
            if not header:
                header = _header(cells)
            elif given := _given(header, cells):
                problems.append(_problem(op, defaults, given, delimiter))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {reader.line_num + skipped}: {error}") from None
    if not problems:
        raise ValueError(f"{path} has no problems. It needs a header, such as m,n,k, and rows.")
    return list(dict.fromkeys(problems))


def _text_of(path: Path) -> tuple[str, str, int]:
    """The text, its delimiter, and how many lines were taken off the top."""
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} has over {_MOST_BYTES} bytes, which is the limit.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook. Save it as CSV.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    if stated := re.match(r'"?sep=([^\r\n])"?[\r\n]+', text):
        return text[stated.end() :], stated[1], 1
    lines = [line for line in text.splitlines()[:_TOP_LINES] if not line.startswith("# ")]
    for line in lines:
        if any(_name(cell) in _columns() for cell in re.split("[,;\t]", line)):
            return text, max(",;\t", key=line.count), 0
    return text, max(",;\t", key="".join(lines).count), 0


@cache
def _columns() -> set[str]:
    return {"op", *(each.name for kind in kinds().values() for each in fields(kind))}


def _name(cell: str) -> str:
    return re.sub(r'[\s"-]+', "_", cell.lower()).strip("_")


def _header(cells: list[str]) -> list[str]:
    """Nothing for a title above the table."""
    names = [_name(cell) for cell in cells]
    if any(name.isdecimal() for name in names):
        raise ValueError("the first row must name the columns, such as m,n,k.")
    if _columns().isdisjoint(names):
        return []
    for name in names:
        if name and name not in _REMARKS and names.count(name) > 1:
            raise ValueError(f"there are two columns {name!r}.")
    return names


def _given(header: list[str], cells: list[str]) -> dict[str, str]:
    """A row's flags. A section's title and a row of totals have none."""
    if any(cells[len(header) :]):
        raise ValueError(f"it has more cells than the header's {len(header)}.")
    # A column with no name is a data frame's index, but only if it comes first.
    if any(cell and not name for name, cell in zip(header[1:], cells[1:])):
        raise ValueError("it has a cell in a column with no name.")
    pairs = [(name, cell) for name, cell in zip(header, cells) if cell]
    if any(name in ("", *_LABELS) and cell.lower().rstrip(":") in _TOTALS for name, cell in pairs):
        return {}
    return {name: cell for name, cell in pairs if name not in ("", *_REMARKS) and name[0] != "#"}


def _problem(op: str, defaults: dict[str, Any], given: dict[str, str], delimiter: str) -> OpProblem:
    chosen = given.pop("op", op).lower()
    types = {each.name: str(each.type) for each in fields(kind_of(chosen))}
    values = {name: _value(name, types.get(name, ""), given[name], delimiter) for name in given}
    return problem(chosen, **(defaults if chosen == op else {}) | values)


def _value(name: str, kind: str, cell: str, delimiter: str) -> Any:
    if "bool" in kind:
        if cell.lower() not in _FLAGS:
            raise ValueError(f"{name} is {cell!r}, not true or false.")
        return _FLAGS[cell.lower()]
    if "tuple" in kind or not ("int" in kind or "float" in kind):
        return cell
    # Where semicolons separate cells, a comma is the decimal mark and a point groups digits.
    group, mark = (".", ",") if delimiter == ";" else (",", ".")
    digits = re.sub(r"(?<=\d)[\s'’](?=\d{3}\b)", "", cell)
    if "int" in kind and re.fullmatch(r"[1-9]\d{0,2}[.,]000", digits) and delimiter == "\t":
        raise ValueError(f"{name} is {cell!r}, which could be either of two numbers.")
    if re.fullmatch(rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?", digits):
        digits = digits.replace(group, "")
    try:
        number = Decimal(digits.replace(mark, "."))
    except InvalidOperation:
        raise ValueError(f"{name} is {cell!r}, not a number.") from None
    if "float" in kind:
        return float(number)
    if not number.is_finite() or number.adjusted() > 18 or number != number.to_integral_value():
        raise ValueError(f"{name} is {cell!r}, not a whole number in range.")
    return int(number)
