"""The one way from Python into an op, be it the library's or a user's kernel."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rocke import _native, devices
from rocke._arrays import Array, Call
from rocke._dynamo import untraced
from rocke._native import Device, Operation, Plan, run_again
from rocke.errors import SpillWarning

operation = cache(_native.operation)


@cache
def with_outputs(name: str) -> tuple[Operation, tuple[str, ...]]:
    """An op, and the names of its outputs."""
    op = operation(name)
    return op, tuple(port.name for port in op.ports if port.role == "output")


@dataclass(frozen=True)
class Invocation:
    """A call of an op that has not run."""

    operation: Operation
    arrays: dict[str, Array]
    options: dict[str, Any]
    device: str | Device | None
    config: str | None
    codegen: str

    def plan(self, arch: str | None = None) -> Plan:
        call = Call(self.device, **self.arrays)
        request = self.operation.request(call.tensors, self.options, self.config, self.codegen)
        return (
            request.plan(call.device.arch, call.device)
            if arch is None
            else request.plan(arch, None)
        )


# Takes a call in place of the device, and gives the results that the call would make.
Handler = Callable[[Invocation], dict[str, Array]]
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)
_invariant = ContextVar("batch_invariant", default=False)


@cache
def _varying_with_the_batch() -> set[Operation]:
    ops = map(operation, _native.operation_names())
    return {op for op in ops if "batch_invariant" in dict(op.options)}


def invoke(
    op: Operation,
    arguments: dict[str, Any],
    device: str | Device | None = None,
    config: str | None = None,
    codegen: str = "llvm",
) -> dict[str, Any]:
    """Runs the op on its tensors and options, of which None is left out.

    Gives `arguments`, with the results that it had to make.
    """
    if _invariant.get() and op in _varying_with_the_batch():
        arguments["batch_invariant"] = True
    if _handler.get() is None and run_again(op, arguments, device, config, codegen):
        return arguments
    return untraced(_plan_and_run)(op, arguments, device, config, codegen)


def _plan_and_run(
    op: Operation,
    arguments: dict[str, Any],
    device: str | Device | None,
    config: str | None,
    codegen: str,
) -> dict[str, Any]:
    if not (config is None or isinstance(config, str)) or not isinstance(codegen, str):
        raise TypeError(f"config and codegen are strings, not {config!r} and {codegen!r}.")
    arrays, options = op.split(arguments)
    if handler := _handler.get():
        with handled_by(None):
            arguments |= handler(Invocation(op, arrays, options, device, config, codegen))
        return arguments
    call = Call(device, **arrays)
    request = op.request(call.tensors, options, config, codegen)
    outputs, workspace_bytes = request.prepare(call.device)
    if scratch := request.take_scratch():
        _warn_of_spill(op, request.plan(call.device.arch, call.device), scratch)
    written = {name: arrays[name] for name in request.written if name in arrays}
    made = []
    for name, shape, dtype in outputs:
        arguments[name], view = call.empty(shape, dtype)
        made.append(view)
    workspace = call.workspace(workspace_bytes) if workspace_bytes else None
    call.run(partial(request.run, made, workspace, call.stream), written)
    return arguments


def _warn_of_spill(op: Operation, plan: Plan, scratch: int) -> None:
    function = json.loads(op.program or "")["functions"][0]
    devices.warn(
        SpillWarning(
            f"{function['file']}:{function['code'][1]}: the kernel {op.name} spills registers on "
            f"{plan.arch}{f' with {plan.config}' if plan.config else ''}: each thread has "
            f"{scratch} bytes of scratch memory, which is slow. Use smaller tiles, or more waves "
            "with rk.waves."
        )
    )


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Within it, the bits of a row or a sequence do not depend on the rest of its batch.

    It holds for the ops that this thread or task runs, and those that it captures in a graph.
    """
    token = _invariant.set(enabled)
    try:
        yield
    finally:
        _invariant.reset(token)


class NoOpError(TypeError):
    """A function that should have run an op returned."""


class _Intercepted(BaseException):
    """Carries an Invocation out of the function that was about to run it."""


def _stop(call: Invocation) -> dict[str, Array]:
    raise _Intercepted(call)


def intercept(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Invocation:
    """The first op that function(*args, **kwargs) would run."""
    try:
        with handled_by(_stop):
            function(*args, **kwargs)
    except _Intercepted as caught:
        invocation: Invocation = caught.args[0]
        return invocation
    raise NoOpError(f"{function!r} ran no op of rocke's.")


def explain(
    op: Callable[..., object], /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Plan:
    """The kernels that op(*args, **kwargs) would run, and why. Nothing runs.

    With `arch`, that GPU need not be present.
    """
    return intercept(op, *args, **kwargs).plan(arch)
