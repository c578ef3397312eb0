"""A kernel's parameters and configs, from Python's annotations and values to the program's."""

import collections.abc
import inspect
import numbers
from collections.abc import Mapping, Sequence
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from rocke.lang import _types
from rocke.lang._translate import builtin_name, is_builtin_name, type_name

Declared = dict[str, Any]  # as docs/formats.md describes a program's parameter

ABSENT = "none"
_RESERVED = ("device", "codegen", "config", "arch")
_SCALARS = {int: "i32", float: "f32", bool: "i1"}
_CONSTANTS: dict[Any, str] = {
    int: "integer",
    bool: "integer",
    float: "real",
    str: "string",
    _types.DType: "string",
    collections.abc.Callable: "function",
}


def declare(parameter: inspect.Parameter, annotation: Any, place: str) -> Declared:
    """A function's default is left to the caller, who has the program's functions."""
    name, default = parameter.name, parameter.default
    if name in _RESERVED:
        raise ValueError(f"{place}: a parameter cannot be named {name}, which the launch takes.")
    base, details, may_be_none = _unwrapped(annotation)
    if base is _types.Tensor:
        optional = {"optional": True} if may_be_none or default is None else {}
        return {"name": name, "kind": "tensor"} | _tensor_details(details) | optional
    if any(each is _types.COMPILE_TIME for each in details):
        kind = _CONSTANTS.get(_constant_type(base, default))
        declared: Declared = {"name": name, "kind": kind}
        if kind == "function" or (kind and not may_be_none and default is parameter.empty):
            return declared
        if kind and not may_be_none and _is_of_kind(default, kind):
            return declared | {"default": constant(declared, default)}
    elif not may_be_none:
        dtype = next((each for each in (*details, base) if isinstance(each, _types.DType)), None)
        if dtype or base in _SCALARS:
            scalar: Declared = {"name": name, "kind": "scalar"}
            scalar["dtype"] = str(dtype or _SCALARS[base])
            return scalar | {"python": True} if base is float and not dtype else scalar
    raise TypeError(
        f"{place}: {name} must be a Tensor, a scalar (int, float, bool, i64 or f64), or a Const of "
        "int, float, bool, str or Callable with a default of that kind. Only a tensor or a "
        "function may be None."
    )


def is_flag(parameter: inspect.Parameter, annotation: Any) -> bool:
    base, details, _ = _unwrapped(annotation)
    is_constant = any(each is _types.COMPILE_TIME for each in details)
    return is_constant and _constant_type(base, parameter.default) is bool


def _unwrapped(annotation: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """The type inside Annotated and Optional, what Annotated adds, and whether None is allowed."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base, details, may_be_none = _unwrapped(parts[0])
        return base, details + parts[1:], may_be_none
    if origin in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        return *_unwrapped(parts[parts[0] is NoneType])[:2], True
    return origin or annotation, (), False


def _tensor_details(details: Sequence[Any]) -> Declared:
    ranks = [each for each in details if isinstance(each, int)]
    dtypes = [type_name(each) for each in details if not isinstance(each, int | None)]
    if len(ranks) > 1 or len(dtypes) > 1:
        raise TypeError("a tensor's annotation has at most one type and one rank.")
    return {key: found[0] for key, found in (("dtype", dtypes), ("rank", ranks)) if found}


def _constant_type(base: Any, default: Any) -> Any:
    """A bare Const has the type of its default."""
    if not isinstance(base, TypeVar):
        return base
    if default is inspect.Parameter.empty:
        return int
    kinds = (bool, float, str, _types.DType, collections.abc.Callable)
    return next((kind for kind in kinds if isinstance(default, kind)), int)  # type: ignore[arg-type]


def _is_of_kind(value: Any, kind: str) -> bool:
    if kind == "string":
        return isinstance(value, (str, _types.DType))
    return isinstance(value, numbers.Integral if kind == "integer" else numbers.Real)


def constant(declared: Declared, value: Any) -> Any:
    """The value as the engine takes it. A Python function has become its name by now."""
    kind = declared["kind"]
    if kind == "function" and not isinstance(value, str):
        if name := ABSENT if value is None else builtin_name(value):
            return name
        raise TypeError(
            f"{declared['name']} must be a function written in Python, one that help(rocke.lang) "
            f"lists, or None, not {value!r}."
        )
    if kind == "tensor" and value is None:
        return ABSENT
    if kind == "real" and value is not None and not isinstance(value, str):
        try:
            return repr(float(value))
        except (TypeError, ValueError, OverflowError):
            raise TypeError(f"{declared['name']} must be a real number, not {value!r}.") from None
    if kind == "integer" and isinstance(value, numbers.Integral):
        return int(value)
    return value.name if isinstance(value, _types.DType) else value


def python_function(value: Any) -> FunctionType | None:
    """The value, if it is a function whose source goes into the program."""
    value = getattr(value, "_rocke_function", value)
    return value if isinstance(value, FunctionType) and not builtin_name(value) else None


def name_for(function: FunctionType, taken: Mapping[str, int]) -> str:
    """Its own name, with a number if the language or another function has that."""
    name = own = function.__name__.strip("<>")
    count = 1
    while name in taken or name == ABSENT or is_builtin_name(name):
        count += 1
        name = f"{own}_{count}"
    return name


def completed_configs(
    configs: Any, signature: inspect.Signature, place: str
) -> list[dict[str, Any]]:
    """Each with the defaults of the constants that only other configs name."""
    given: list[Any] = list(configs) if isinstance(configs, collections.abc.Iterable) else [None]
    if not all(isinstance(each, Mapping) for each in given):
        raise TypeError(f'{place}: configs is a list of dicts, such as [{{"BLOCK": 256}}].')
    defaults = {name: each.default for name, each in signature.parameters.items()}
    names = list(dict.fromkeys(name for each in given for name in each))
    for name in names:
        if name not in defaults:
            raise TypeError(
                f"{place}: a config sets {name}, but the parameters are {', '.join(defaults)}."
            )
        if defaults[name] is inspect.Parameter.empty and not all(name in each for each in given):
            raise TypeError(f"{place}: {name} has no default, so every config must set it.")
    if not names:
        return []
    return [{name: each.get(name, defaults[name]) for name in names} for each in given]


def config_of(
    config: Mapping[str, Any], declared: Mapping[str, Declared], place: str
) -> dict[str, Any]:
    """As the program has it."""
    for name, value in config.items():
        kind = declared[name]["kind"]
        if kind in ("tensor", "scalar"):
            raise TypeError(f"{place}: a config sets {name}, which is not a Const parameter.")
        if kind != "function" and not _is_of_kind(value, kind):
            raise TypeError(f"{place}: a config sets {name} to {value!r}, which is no {kind}.")
    return {name: constant(declared[name], value) for name, value in config.items()}
