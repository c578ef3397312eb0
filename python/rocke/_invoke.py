"""The one way from Python into an op, be it the library's or a user's kernel."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rocke import _native
from rocke._arrays import Array, Call
from rocke._dynamo import untraced
from rocke._native import Device, Operation, Plan, run_again

operation = cache(_native.operation)


@dataclass(frozen=True)
class Invocation:
    """A call of an op that has not run."""

    operation: Operation
    arrays: dict[str, Array | None]
    options: dict[str, Any]
    device: str | Device | None
    config: str | None
    codegen: str

    def plan(self, arch: str | None = None) -> Plan:
        call = Call(self.device, **self.arrays)
        request = self.operation.request(call.tensors, self.options, self.config, self.codegen)
        return request.plan(*call.target(arch))


class _Intercepted(BaseException):
    """Carries an Invocation out of the function that was about to run it."""


_intercepting = ContextVar("intercepting", default=False)


def invoke(
    op: Operation,
    arrays: dict[str, Array | None],
    options: dict[str, Any],
    device: str | Device | None = None,
    config: str | None = None,
    codegen: str = "llvm",
) -> dict[str, Array]:
    """Runs the op, and gives `arrays` with the results that it had to make. None is left out."""
    if not _intercepting.get() and run_again(op, arrays, options, device, config, codegen):
        return arrays
    return untraced(_plan_and_run)(op, arrays, options, device, config, codegen)


def _plan_and_run(
    op: Operation,
    arrays: dict[str, Array | None],
    options: dict[str, Any],
    device: str | Device | None,
    config: str | None,
    codegen: str,
) -> dict[str, Array]:
    if not (config is None or isinstance(config, str)) or not isinstance(codegen, str):
        raise TypeError(f"config and codegen are strings, not {config!r} and {codegen!r}.")
    if _intercepting.get():
        raise _Intercepted(Invocation(op, arrays, options, device, config, codegen))
    call = Call(device, **arrays)
    request = op.request(call.tensors, options, config, codegen)
    outputs, workspace_bytes = request.prepare(call.device)
    written = {name: arrays[name] for name in request.written if name in call.tensors}
    made = []
    for name, shape, dtype in outputs:
        arrays[name], view = call.empty(shape, dtype)
        made.append(view)
    workspace = call.workspace(workspace_bytes) if workspace_bytes else None
    call.run(partial(request.run, made, workspace, call.stream), written)
    return arrays


def intercept(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Invocation:
    """The first op that function(*args, **kwargs) would run."""
    token = _intercepting.set(True)
    try:
        function(*args, **kwargs)
    except _Intercepted as caught:
        invocation: Invocation = caught.args[0]
        return invocation
    finally:
        _intercepting.reset(token)
    raise TypeError(f"{function!r} ran no op of rocke's.")


def explain(
    op: Callable[..., object], /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Plan:
    """The kernels that op(*args, **kwargs) would run, and why. Nothing runs.

    With `arch`, that GPU need not be present.
    """
    return intercept(op, *args, **kwargs).plan(arch)
