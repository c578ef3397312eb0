"""The value of one cell of a table."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

_SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def is_numeric(kind: str) -> bool:
    return "tuple" not in kind and ("int" in kind or "float" in kind)


def value_of(name: str, kind: str, cell: str, delimiter: str) -> Any:
    """`kind` is the text of the flag's type."""
    if "bool" in kind:
        # A data frame's column of 0 and 1 becomes floats once a cell is empty.
        if (word := re.sub(r"[.,]0+$", "", cell.lower())) not in _SWITCH:
            raise ValueError(f"{name} is {cell!r}, not true or false.")
        return _SWITCH[word]
    if not is_numeric(kind) or cell.lower() == "none":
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
