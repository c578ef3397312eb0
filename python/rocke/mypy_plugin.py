"""An optional plugin for mypy, for what Python's own typing cannot say of a kernel.

    [tool.mypy]
    plugins = ["rocke.mypy_plugin"]

It accepts `Tensor[2]` and `Tensor[f16, 2]`, and checks a kernel's arguments in a call that also has
`device=`, `config=` or `codegen=`.
"""

from typing import Any

from mypy.nodes import ARG_NAMED_OPT
from mypy.plugin import Plugin
from mypy.types import AnyType, Parameters, TypeOfAny, UnionType

_LAUNCH_KEYWORDS = ["device", "config", "codegen"]


class KernelPlugin(Plugin):  # type: ignore[misc]
    def get_type_analyze_hook(self, fullname: str) -> Any:
        return _tensor if fullname == "rocke.lang._annotations.Tensor" else None

    def get_method_signature_hook(self, fullname: str) -> Any:
        return _call if fullname == "rocke.lang._kernel.Kernel.__call__" else None


def _tensor(context: Any) -> Any:
    """Whatever its subscript."""
    inside = context.api.named_type("rocke.lang._types.Tensor", [])
    return UnionType([inside, AnyType(TypeOfAny.special_form)])


def _call(context: Any) -> Any:
    """Each overload, with the kernel's own parameters in place of *args and **kwargs."""
    own, given = context.type.args[0], context.default_signature
    if not isinstance(own, Parameters) or any(kind.is_star() for kind in own.arg_kinds):
        return given
    launch = [i for i, name in enumerate(given.arg_names) if name in _LAUNCH_KEYWORDS]
    return given.copy_modified(
        arg_types=[*own.arg_types, *(given.arg_types[i] for i in launch)],
        arg_kinds=[*own.arg_kinds, *[ARG_NAMED_OPT] * len(launch)],
        arg_names=[*own.arg_names, *(given.arg_names[i] for i in launch)],
    )


def plugin(version: str) -> type[KernelPlugin]:
    return KernelPlugin
