"""The syntax tree of a function, from its file."""

import ast
import inspect
import weakref
from types import CodeType

# By identity, since the code of two different sources can be equal.
_trees: dict[int, ast.AST] = {}


def definition_of(code: CodeType) -> ast.AST:
    """It is read once, so that a later edit of the file changes no kernel."""
    if id(code) not in _trees:
        _trees[id(code)] = _read(code)
        weakref.finalize(code, _trees.pop, id(code), None)
    return _trees[id(code)]


def _read(code: CodeType) -> ast.AST:
    try:
        lines, first = inspect.findsource(code)
    except OSError:
        raise ValueError(
            f"the source of {code.co_name} cannot be read. Define it in a file or a notebook."
        ) from None
    if code.co_name == "<lambda>":
        nodes = ast.walk(ast.parse("".join(lines)))
        found = [n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
        if len(found) > 1:
            found = _innermost_around(code, found)
        if len(found) != 1:
            raise ValueError(
                f"{code.co_filename}:{code.co_firstlineno}: lambdas that share a line cannot "
                "be told apart without the columns that Python 3.11 and later record. "
                "Write this one as a def."
            )
        return found[0]
    # Under an `if`, the text keeps its indentation, which a docstring might not share.
    text = "".join(inspect.getblock(lines[first:]))
    nested = text[0].isspace()
    tree = ast.increment_lineno(ast.parse("if 1:\n" * nested + text), first - nested)
    return next(n for n in ast.walk(tree) if isinstance(n, ast.stmt) and not isinstance(n, ast.If))


def _innermost_around(code: CodeType, lambdas: list[ast.Lambda]) -> list[ast.Lambda]:
    """The last lambda whose body has one of the code's instructions. Outer ones come first."""
    spans = [
        ((line, column), (last_line, end))
        for line, last_line, column, end in getattr(code, "co_positions", tuple)()
        if column is not None and end
    ]

    def has_any(body: ast.expr) -> bool:
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return any(first <= start and end <= last for start, end in spans)

    return [each for each in lambdas if has_any(each.body)][-1:]
