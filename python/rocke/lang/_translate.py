"""A function's syntax tree as a program for the engine.

A node is [kind, line, text or number, children...]. Names from outside the function are looked up
here: constants become literals, and other functions become part of the program.
"""

import ast
import builtins
import inspect
import math
import numbers
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, NoReturn

import rocke
from rocke._arrays import dtype_name
from rocke._files import as_utf8
from rocke.lang import _types, _verbs
from rocke.lang._other_names import advice_for
from rocke.lang._outer import MISSING, OuterNames
from rocke.lang._source import definition_of

Node = list[Any]

_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.MatMult: "@",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.UAdd: "+",
    ast.USub: "-",
    ast.Invert: "~",
    ast.Not: "not",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Is: "is",
    ast.IsNot: "is",
    ast.In: "in",
    ast.NotIn: "in",
}
_PYTHON = (
    "abs all any bool divmod enumerate float int len list max min pow print range reversed round "
    "str sum tuple zip"
)
_MATH = "cos erf exp fabs isfinite isinf isnan log log2 sin sqrt tanh"
_BUILTINS: dict[int, str] = {
    **{id(getattr(builtins, name)): name for name in _PYTHON.split()},
    **{id(getattr(math, name)): name for name in _MATH.split()},
    id(math.floor): "round_down",
    id(math.ceil): "round_up",
    id(math.trunc): "int",
    **{id(getattr(_verbs, name)): name for name in _verbs.__all__},
    id(_types.target): "target",
    id(_types.op): "op",
}
_ADVICE: dict[type, str] = {
    ast.Break: "`break`; put the condition in a `while`",
    ast.Continue: "`continue`; put the rest of the loop under an `if`",
    ast.Return: "`return` inside a loop; put the condition in a `while`",
    ast.Import: "`import`; import outside the kernel",
    ast.ImportFrom: "`import`; import outside the kernel",
}
_UNKNOWN = object()


def builtin_name(value: Any) -> str | None:
    """The engine's name for a function that it has."""
    return _BUILTINS.get(id(value)) if callable(value) else None


def is_builtin_name(name: str) -> bool:
    return name in _BUILTINS.values()


def type_name(value: Any) -> str:
    return value.name if isinstance(value, _types.DType) else dtype_name(value)


class Functions:
    """A kernel and the functions that it calls, in that order."""

    def __init__(self, kernel: FunctionType) -> None:
        self.entries: list[dict[str, Any]] = []
        self.outer_names = OuterNames()
        self._indices: dict[FunctionType, int] = {}
        self.index(kernel)

    def index(self, function: FunctionType) -> int:
        if function not in self._indices:
            self._indices[function] = len(self.entries)
            entry: dict[str, Any] = {"file": as_utf8(function.__code__.co_filename)}
            self.entries.append(entry)
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                self.outer_names.attribute(function, part)
            entry["code"] = _Translator(function, self).run()
        return self._indices[function]


class _Translator:
    def __init__(self, function: FunctionType, functions: Functions) -> None:
        self._function, self._functions = function, functions
        self._locals: set[str] = set()

    def run(self) -> Node:
        definition = definition_of(self._function.__code__)
        if not isinstance(definition, (ast.FunctionDef, ast.Lambda)):
            self._unsupported(definition)
        return self._definition(definition, outermost=True)

    def _refuse(self, node: Any, message: str) -> NoReturn:
        raise ValueError(f"{self._function.__code__.co_filename}:{node.lineno}: {message}")

    def _unsupported(self, node: ast.AST) -> NoReturn:
        shown = textwrap.shorten(ast.unparse(node).partition("\n")[0], 50, placeholder="...")
        self._refuse(node, f"a kernel cannot have {_ADVICE.get(type(node), f'`{shown}`')}.")

    def _definition(self, node: ast.FunctionDef | ast.Lambda, outermost: bool = False) -> Node:
        given, line = node.args, node.lineno
        if given.vararg or given.kwarg:
            self._refuse(node, "a kernel's function cannot take *args or **kwargs.")
        positional = [a.arg for a in given.posonlyargs + given.args]
        names = positional + [a.arg for a in given.kwonlyargs]
        if outermost:
            signature = inspect.signature(self._function, follow_wrapped=False).parameters.values()
            defaults = {
                p.name: self._constant(p.default, node)
                for p in signature
                if p.default is not p.empty
            }
        else:
            pairs = [
                *zip(positional[::-1], given.defaults[::-1]),
                *zip(names[len(positional) :], given.kw_defaults),
            ]
            defaults = {name: self._expression(value) for name, value in pairs if value is not None}
        parameters = [
            ["keyword", line, n, defaults[n]] if n in defaults else ["name", line, n] for n in names
        ]

        outer = self._locals
        self._locals = outer | {*names, *_assigned(node)}
        body = [ast.Return(node.body, lineno=line)] if isinstance(node, ast.Lambda) else node.body
        code = self._block(body, line, may_return=True)
        self._locals = outer
        return [
            "function",
            line,
            getattr(node, "name", "lambda"),
            ["tuple", line, None, *parameters],
            code,
        ]

    def _block(self, statements: Sequence[ast.stmt], line: int, may_return: bool = False) -> Node:
        """What follows an `if` that returns moves into its branches, so no jump is needed."""
        block: Node = ["block", line, None]
        for i, node in enumerate(statements):
            at = node.lineno
            if may_return and isinstance(node, ast.Return):
                return [
                    *block,
                    ["assign", at, None, ["name", at, "return"], self._optional(node.value, at)],
                ]
            if may_return and isinstance(node, ast.If) and _returns(node):
                sides = [
                    self._block([*side, *statements[i + 1 :]], at, True)
                    for side in (node.body, node.orelse)
                ]
                return [*block, ["if", at, None, self._expression(node.test), *sides]]
            block += self._statement(node, at)
        return block

    def _statement(self, node: ast.stmt, at: int) -> list[Node]:
        value = self._expression
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                return []
            case ast.Expr(expression):
                return [value(expression)]
            case ast.Assign([target], source) | ast.AnnAssign(target, _, ast.expr() as source):
                return [["assign", at, None, value(target), value(source)]]
            case ast.Assign(targets, source):
                held = ["name", at, f"={at}"]
                copies = [["assign", at, None, value(target), held] for target in targets]
                return [["assign", at, None, held, value(source)], *copies]
            case ast.AugAssign(target, op, source):
                return [["update", at, _SYMBOLS[type(op)], value(target), value(source)]]
            case ast.If(test, body, otherwise):
                return [
                    ["if", at, None, value(test), self._block(body, at), self._block(otherwise, at)]
                ]
            case ast.For(target, items, body, []):
                return [["for", at, None, value(target), value(items), self._block(body, at)]]
            case ast.While(test, body, []):
                return [["while", at, None, value(test), self._block(body, at)]]
            case ast.Assert(test, message):
                text = value(message) if message else ["string", at, ast.unparse(test)]
                return [["assert", at, None, value(test), text]]
            case ast.FunctionDef(name, decorator_list=[]):
                return [["assign", at, None, ["name", at, name], self._definition(node)]]
        self._unsupported(node)

    def _optional(self, node: ast.expr | None, at: int) -> Node:
        return ["none", at, None] if node is None else self._expression(node)

    def _expression(self, node: ast.expr) -> Node:
        value, at = self._expression, node.lineno
        if (known := self._from_outside(node)) is not _UNKNOWN:
            return self._constant(known, node)
        match node:
            case ast.Name(name):
                return ["name", at, name]
            case ast.Attribute(owner, name):
                return ["attribute", at, name, value(owner)]
            case ast.Tuple(items):
                return ["tuple", at, None, *map(value, items)]
            case ast.List(items):
                return ["list", at, None, *map(value, items)]
            case ast.Starred(items):
                return ["star", at, None, value(items)]
            case ast.UnaryOp(op, operand):
                return ["unary", at, _SYMBOLS[type(op)], value(operand)]
            case ast.BinOp(left, op, right):
                return ["binary", at, _SYMBOLS[type(op)], value(left), value(right)]
            case ast.BoolOp(op, operands):
                return _chain(
                    "and" if isinstance(op, ast.And) else "or", at, [*map(value, operands)]
                )
            case ast.Compare(first, ops, others):
                return _comparisons([*map(value, [first, *others])], ops, at)
            case ast.IfExp(test, chosen, other):
                return ["choose", at, None, value(test), value(chosen), value(other)]
            case ast.Subscript(whole, index):
                return ["index", at, None, value(whole), value(index)]
            case ast.Slice(first, end, step):
                return ["slice", at, None, *(self._optional(n, at) for n in (first, end, step))]
            case ast.Call(function, [ast.GeneratorExp(item, loops)], []) if any(
                self._from_outside(function) is each for each in (any, all)
            ):
                return self._repeated(item, loops, self._from_outside(function).__name__)
            case ast.Call(function, arguments, keywords) if all(k.arg for k in keywords):
                named = [["keyword", at, k.arg, value(k.value)] for k in keywords]
                return ["call", at, None, value(function), *map(value, arguments), *named]
            case ast.Lambda():
                return self._definition(node)
            case ast.ListComp(item, loops):
                return ["call", at, None, ["builtin", at, "list"], self._repeated(item, loops)]
            case ast.GeneratorExp(item, loops):
                return self._repeated(item, loops)
            case ast.JoinedStr(parts):
                return ["call", at, None, ["builtin", at, "str"], *map(value, parts)]
            case ast.FormattedValue(part, _, None):
                return value(part)
        self._unsupported(node)

    def _repeated(
        self, item: ast.expr, loops: Sequence[ast.comprehension], deciding: str | None = None
    ) -> Node:
        """A comprehension's items, or, if `deciding` is "any" or "all", that function of them."""
        (loop, *inner), at = loops, item.lineno
        source, outer = self._expression(loop.iter), self._locals
        self._locals = outer | {*_assigned(loop)}
        kind = deciding or ("flat" if inner or loop.ifs else None)
        body = self._repeated(item, inner, deciding) if inner else self._expression(item)
        if kind == "flat" and not inner:
            body = ["tuple", at, None, body]
        skipped: Node = ["bool", at, int(deciding == "all")] if deciding else ["tuple", at, None]
        for test in reversed(loop.ifs):
            known = ["call", at, None, ["builtin", at, "filter"], self._expression(test)]
            body = ["choose", at, None, known, body, skipped]
        target = self._expression(loop.target)
        self._locals = outer
        return ["comprehension", at, kind, target, source, body]

    def _from_outside(self, node: ast.expr) -> Any:
        """The value of a literal, of a name that is not the function's own, or of its attribute."""
        match node:
            case ast.Constant(literal):
                return literal
            case ast.Name(name) if name not in self._locals:
                found = self._functions.outer_names.look_up(self._function, name)
                if found is not MISSING:
                    return found
                if name in self._function.__code__.co_freevars:
                    self._refuse(node, f"{name} has no value yet.")
                self._refuse(node, f"the name {name} is not defined.")
            case ast.Attribute(owner, name):
                whole = self._from_outside(owner)
                if whole is _UNKNOWN or id(whole) in _BUILTINS or isinstance(whole, _types.DType):
                    return _UNKNOWN
                found = self._functions.outer_names.attribute(whole, name)
                if found is MISSING:
                    advice = advice_for(name, vars(whole)) if whole is rocke.lang else ""
                    self._refuse(node, f"{ast.unparse(owner)} has no {name}.{advice}")
                return found
        return _UNKNOWN

    def _constant(self, value: Any, node: Any) -> Node:
        at = node.lineno
        value = getattr(value, "_rocke_function", value)
        if id(value) in _BUILTINS:
            return ["builtin", at, _BUILTINS[id(value)]]
        if value is None or isinstance(value, bool):
            return ["none", at, None] if value is None else ["bool", at, int(value)]
        if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**63:
            return ["integer", at, int(value)]
        if isinstance(value, numbers.Integral) and 0 < int(value) < 2**64:
            return ["call", at, None, ["type", at, "u64"], ["integer", at, int(value) - 2**64]]
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            return ["real", at, repr(float(value))]
        if isinstance(value, str):
            return ["string", at, value]
        if isinstance(value, list):
            items = (
                self._constant(item, node) for item in self._functions.outer_names.items(value)
            )
            return ["call", at, None, ["builtin", at, "outer_list"], *items]
        if isinstance(value, (tuple, range)):
            return ["tuple", at, None, *(self._constant(item, node) for item in value)]
        if isinstance(value, FunctionType):
            return ["global", at, self._functions.index(value)]
        with suppress(TypeError):
            return ["type", at, type_name(value)]
        if value is rocke.Layout:
            return ["builtin", at, "Layout"]
        if isinstance(value, rocke.Layout):
            digits = (self._constant(part, node) for part in (value.threads, value.slots))
            return ["call", at, None, ["builtin", at, "Layout"], *digits]
        kind = type(value).__name__
        shown = ast.unparse(node) if isinstance(node, ast.expr) else "a default"
        if callable(value):
            self._refuse(
                node,
                f"a kernel cannot call {shown}. It can call functions written in Python, and "
                "those that help(rocke.lang) lists.",
            )
        self._refuse(
            node,
            f"{shown} is of the type {kind}. From outside, a kernel can use numbers of up to 64 "
            "bits, strings, tuples, types, layouts and Python functions. Pass arrays as arguments.",
        )


def _assigned(scope: ast.AST) -> Iterator[str]:
    """The names that a scope binds, without those of the scopes inside it."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, (ast.Lambda, ast.comprehension)):
            yield from _assigned(node)


def _returns(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return any(map(_returns, [*node.body, *node.orelse]))
    return isinstance(node, ast.Return)


def _comparisons(operands: list[Node], ops: Sequence[ast.cmpop], at: int) -> Node:
    left, right, *rest = operands
    if rest and right[0] not in ("name", "integer", "real"):
        # The middle one is computed once, as the argument of a function that has the comparisons.
        names = [["name", at, f"={side}{len(rest)}"] for side in "<>"]
        result = ["assign", at, None, ["name", at, "return"], _comparisons(names + rest, ops, at)]
        function = ["function", at, "comparison", ["tuple", at, None, *names], result]
        return ["call", at, None, function, left, right]
    test = ["binary", at, _SYMBOLS[type(ops[0])], left, right]
    if isinstance(ops[0], (ast.IsNot, ast.NotIn)):
        test = ["unary", at, "not", test]
    return ["and", at, None, test, _comparisons([right, *rest], ops[1:], at)] if rest else test


def _chain(kind: str, at: int, operands: list[Node]) -> Node:
    first, *rest = operands
    return [kind, at, None, first, _chain(kind, at, rest)] if rest else first
