"""Defining ops of torch.library, and choosing how a call reaches its kernel."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rocke import devices
from rocke._native import Device

PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_libraries: list[torch.library.Library] = []  # an op lasts as long as its library
_host_device: Device | None = None

Unread = Callable[[dict[str, Any]], Collection[str]]


@contextmanager
def host_device(device: str | Device | None) -> Iterator[None]:
    """Within this, in every thread, CPU tensors run on `device`, such as "emu:gfx942"."""
    global _host_device
    before, _host_device = _host_device, None if device is None else devices.device(device)
    try:
        yield
    finally:
        _host_device = before


def device_for(tensor: Tensor) -> Device | None:
    """The `device=` of an op on this tensor."""
    return _host_device if _host_device is not None and tensor.is_cpu else None


class ByName:
    """A function that is passed the values that its parameters name, and with **rest all others."""

    def __init__(self, what: str, function: Callable[..., Any], offered: Collection[str]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
        if unknown := [name for name in named if name not in offered]:
            raise TypeError(f"{what} takes {unknown[0]}, but may name only {', '.join(offered)}.")
        self.names = named if len(named) == len(parameters) else list(offered)

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in self.names if name in values}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._function(**self.select(values))


class Backward:
    """Autograd for an op, from a function that gives a dict of gradients by argument.

    The function may name arguments, outputs, `grad_` and an output, and `wanted`: the shape and
    type of each argument that needs a gradient. Only what it names is saved.

    Args:
        regardless: the arguments that may be given although the function does not take them. With
            any other, backward is refused, and an unused output's gradient is None. By default any
            may be given, and that gradient is zeros.
        unread: is given the call's arguments and outputs by name, and lists those that the function
            can do without for this call. They are not saved, and it gets None for them.
    """

    def __init__(
        self,
        op: str,
        function: Callable[..., Any],
        arguments: Sequence[str],
        outputs: Sequence[str],
        regardless: Collection[str] | None = None,
        unread: Unread | None = None,
    ) -> None:
        self._unread = unread
        self._op, self._arguments, self._outputs = op, arguments, outputs
        self._grads = [f"grad_{name}" for name in outputs]
        read = [name for name in arguments if name not in (regardless or ())]
        offered = [*read, *outputs, *self._grads, "wanted"]
        self._function = ByName(f"{op}: backward", function, offered)
        self._zeros = regardless is None
        self._uncovered = [] if self._zeros else [n for n in read if n not in self._function.names]

    def save(self, ctx: Any, given: dict[str, Any], output: Any) -> None:
        needed = (name for name, needs in zip(self._arguments, ctx.needs_input_grad) if needs)
        ctx.wanted = {name: (given[name].shape, given[name].dtype) for name in needed}
        ctx.uncovered = [name for name in self._uncovered if given.get(name) is not None]
        ctx.set_materialize_grads(self._zeros)
        results = zip(self._outputs, output if isinstance(output, tuple) else (output,))
        values = {"wanted": ctx.wanted, **given, **dict(results)}
        if self._unread is not None:
            values |= dict.fromkeys(self._unread(values))
        ctx.others = self._function.select(values)
        ctx.tensors = [name for name, value in ctx.others.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*map(ctx.others.pop, ctx.tensors))

    def __call__(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.uncovered:
            raise NotImplementedError(f"{self._op} has no gradient with {ctx.uncovered[0]}.")
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.others | dict(zip(ctx.tensors, ctx.saved_tensors))
        found = self._function(saved | dict(zip(self._grads, grads)))
        if not isinstance(found, Mapping) or not found.keys() <= set(self._arguments):
            raise TypeError(
                f"{self._op}: backward must return a dict with keys among "
                f"{', '.join(self._arguments)}."
            )
        if missing := [name for name in ctx.wanted if name not in found]:
            raise NotImplementedError(
                f"{self._op}: backward gives no gradient for {missing[0]}. Detach it."
            )
        given = self._arguments[: len(ctx.needs_input_grad) - 1]
        return *map(found.get, given), None


def define(
    name: str,
    arguments: Sequence[str],
    results: int,
    run: Callable[[dict[str, Any]], Sequence[Tensor | None]],
    shapes: Callable[[dict[str, Any]], Sequence[Tensor | None]],
    backward: Backward | None = None,
    check: Callable[..., None] | None = None,
    direct: bool = False,
    recording: Callable[[dict[str, Any]], Any] | None = None,
) -> Any:
    """Defines the op "namespace::name[.overload]". With no `backward`, asking for one fails.

    Args:
        arguments: each as a schema declares it.
        run, shapes: take the arguments by name, less any that have their default.
        check: is given each call's arguments before PyTorch turns tensors among them into numbers.
        direct: `run` checks its own arguments, of which all positional ones are tensors. So a call
            that nothing but autograd observes may skip the dispatcher.
        recording: is given the arguments that are not None, by name, when gradients are recorded.
            It makes the call's results from other differentiable calls, or gives NotImplemented.
    """
    namespace, _, local = name.partition("::")
    short, _, overload = local.partition(".")
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    # The kernels take any strides, but are chosen for those that eager mode would give them.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    library.define(f"{local}({', '.join(arguments)}) -> {returns}", tags=tags)
    packet = getattr(getattr(torch.ops, namespace), short)
    op = getattr(packet, overload or "default")
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    names, mutates = list(defaults), op._schema.is_mutable

    def returned(values: Sequence[Tensor | None]) -> Any:
        return values[0] if results == 1 else tuple(values) or None

    def run_unrecorded(*args: Any, **keywords: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents(args)
        recording = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # torch.no_grad takes several times as long
        try:
            return returned(run(dict(zip(names, args), **keywords)))
        finally:
            torch._C._set_grad_enabled(recording)

    def fake(*args: Any, **keywords: Any) -> Any:
        return returned(shapes(dict(zip(names, args), **keywords)))

    class Recorded(torch.autograd.Function):  # type: ignore[misc]
        """register_autograd's takes a time that grows as the square of a schema's length."""

        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            *given, (keys, keywords) = args
            output = below_autograd(keys, given, keywords)
            if backward is not None:
                backward.save(ctx, defaults | dict(zip(names, given), **keywords), output)
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            if backward is None:
                raise NotImplementedError(f"{name} has no gradient. Detach its inputs or results.")
            return backward(ctx, *grads)

    def below_autograd(keys: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if keys is None:  # the call has skipped the dispatcher, and gradients are off
            return returned(run(dict(zip(names, args), **keywords)))
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **keywords)

    def with_autograd(keys: Any, /, *args: Any, **keywords: Any) -> Any:
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return below_autograd(keys, args, keywords)
        if recording is not None:
            named = dict(zip(names, args), **keywords)
            made = recording({key: each for key, each in named.items() if each is not None})
            if made is not NotImplemented:
                return made
        if not mutates:
            return Recorded.apply(*args, (keys, keywords))
        key = next(key for key, each in zip(names, args) if getattr(each, "requires_grad", False))
        raise NotImplementedError(
            f"{name} mutates its arguments, so it has no gradient, but {key} requires one. "
            "Detach it, or use torch.no_grad()."
        )

    dispatched = op._op

    def past_dispatcher(*args: Any, **keywords: Any) -> Any:
        tensors, rest = args, keywords
        if not options.issuperset(keywords):  # tensors are given by name
            rest = dict(keywords)
            tensors = (*args, *(rest.pop(key, None) for key in names[len(args) : positional]))
        if 0 < len(tensors) <= positional and options.issuperset(rest):
            if not torch.is_grad_enabled():
                if unobserved(tensors):
                    return returned(run(dict(zip(names, tensors), **rest)))
            elif _only_recorded(tensors) and not any(isinstance(x, Tensor) for x in rest.values()):
                return with_autograd(None, *tensors, **rest)
        return dispatched(*args, **keywords)

    if direct:
        options = {each.name for each in op._schema.arguments if each.kwarg_only}
        positional, op._op = len(names) - len(options), past_dispatcher
    Recorded._backward_cls.__name__ = f"{namespace}::{short}"  # as errors and profiles show it
    if check is not None:
        packet._op, op._op = _checking(packet._op, check), _checking(op._op, check)
    library.impl(local, run_unrecorded, "CompositeExplicitAutograd")
    library.impl(local, with_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(name, fake, lib=library)
    return op


def _checking(call: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @wraps(call)
    def checked(*args: Any, **keywords: Any) -> Any:
        check(*args, **keywords)
        return call(*args, **keywords)

    return checked


def _only_recorded(tensors: Sequence[Tensor | None]) -> bool:
    return unobserved(tensors, but_autograd=True) and torch._C._any_requires_grad(*tensors)


def unobserved(tensors: Sequence[Tensor | None], but_autograd: bool = False) -> bool:
    """Whether nothing records, traces or transforms a call on these, of which the first is given.

    Such a call may skip PyTorch's dispatcher, which costs more host time than the op itself.
    """
    if torch.compiler.is_dynamo_compiling():  # other tracers are modes, which are found below
        return False
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    if not PLAIN.issuperset(map(type, tensors)):
        return False
    if not but_autograd and torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        return False
    return not (
        tensors[0] is None
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
    )


def refuse_tangents(values: Iterable[object]) -> None:
    """torch.library would drop them without a word."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in values):
        raise NotImplementedError("rocke's ops have no forward-mode derivatives. Use reverse mode.")


def check_constant(name: str, value: object) -> None:
    """An option is read as a number, which would drop its gradient without a word."""
    if not isinstance(value, Tensor):
        return
    refuse_tangents([value])
    if value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"rocke's ops have no gradient for {name}. Detach it, or apply it with PyTorch's ops."
        )


def autocasting(tensor: Tensor) -> bool:
    return bool(
        torch._C._is_any_autocast_enabled()
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a product in the type that torch.autocast asks for, if it is on."""
    if not (torch._C._is_any_autocast_enabled() and autocasting(tensors[0])):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return tuple(t.to(dtype) if t is not None and t.dtype in eligible else t for t in tensors)
