"""Each op of the registry as torch.ops.rocke.NAME, made from its Operation.

The op takes its tensors and then, by keyword, its options. It returns each of its outputs, or None
for one that the call does not make. The overload `into` also takes outputs, and writes to those.
An op that may update a tensor, but need not, also has the overload `stateless`, which takes none.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocke import _native, devices
from rocke._arrays import check_gradient, dtype_name, torch_dtype
from rocke._invoke import Invocation, invoke, with_outputs
from rocke.torch._library import Backward, Unread, define, device_for, unobserved
from rocke.torch._shapes import result_forms

_TYPES = {
    "flag": "bool",
    "integer": "SymInt",
    "real": "float",
    "text": "str",
    "integers": "SymInt[]",
    "type": "ScalarType",
}
# Where a keyword is called device, PyTorch takes it for that of the results.
_LAUNCH = ("config", "codegen", "host_device")
# The names of each op's outputs and optional updated tensors, in a form that Dynamo can read.
_outputs: dict[str, tuple[str, ...]] = {}
_states: dict[str, tuple[str, ...]] = {}
_formulas: dict[str, tuple[Callable[..., Any], Collection[str], Unread | None]] = {}
_recording_forms: dict[str, Callable[[dict[str, Any]], Any]] = {}


def gradient(
    *ops: str, regardless: Collection[str] = (), unread: Unread | None = None
) -> Callable[[Callable[..., Any]], None]:
    """Decorates the `Backward` function of these ops. Any other op refuses a backward pass."""
    return lambda function: _formulas.update(dict.fromkeys(ops, (function, regardless, unread)))


def when_recording(*ops: str) -> Callable[[Callable[[dict[str, Any]], Any]], None]:
    """Decorates the `recording` function of these ops, which calls a form that keeps more."""
    return lambda function: _recording_forms.update(dict.fromkeys(ops, function))


def define_all() -> None:
    for name in _native.operation_names():
        _define(name, "default", ("input", "updated"))
        _define(name, "into", ("input", "updated", "output"))
        ports = with_outputs(name)[0].ports
        _outputs[name] = with_outputs(name)[1]
        updated = [port for port in ports if port.role == "updated"]
        if updated and all(port.optional for port in updated):
            _states[name] = tuple(port.name for port in updated)
            _define(name, "stateless", ("input",))


def overload_for(name: str, given: Collection[str]) -> Any:
    """For a call with these arguments. Inductor 2.11 fails on a writing op that writes nothing."""
    packet = getattr(torch.ops.rocke, name)
    if any(each in given for each in _outputs.get(name, ())):
        return packet.into
    if name in _states and not any(each in given for each in _states[name]):
        return packet.stateless
    return packet.default


def one_line(epilogue: str) -> str:
    """For a graph. Inductor copies a node's arguments into a comment of one line."""
    return epilogue.replace("\n", r"\n")


def _in_lines(given: dict[str, Any]) -> dict[str, Any]:
    if (epilogue := given.get("epilogue")) and "\n" not in epilogue:
        given["epilogue"] = epilogue.replace(r"\n", "\n")
    return given


def run_op(op: _native.Operation, given: dict[str, Any], *how: Any) -> dict[str, Any]:
    """`invoke`, also on weights that are mapped from a file, which may start at any byte."""
    try:
        return invoke(op, given, *how)
    except ValueError:
        inputs = {port.name: given.get(port.name) for port in op.ports if port.role == "input"}
        odd = [k for k, t in inputs.items() if isinstance(t, Tensor) and t.data_ptr() % t.itemsize]
        if not odd:
            raise
    given.update((key, given[key].clone()) for key in odd)
    return invoke(op, given, *how)


def _define(name: str, overload: str, roles: Collection[str]) -> None:
    op, outputs = with_outputs(name)
    ports = [port for port in op.ports if port.role in roles]
    ports.sort(key=lambda port: (port.role == "output", port.optional))
    arguments = []
    for index, port in enumerate(ports):
        kind = "Tensor" if port.role == "input" else f"Tensor(a{index}!)"
        optional = port.optional or port.role == "output"
        arguments.append(f"{kind}? {port.name}=None" if optional else f"{kind} {port.name}")
    keywords = {option: _TYPES[kind] for option, kind in op.options} | dict.fromkeys(_LAUNCH, "str")
    arguments += ["*", *(f"{kind}? {key}=None" for key, kind in keywords.items())]

    def run(given: dict[str, Any]) -> list[Tensor | None]:
        made = [key if given.get(key) is None else "" for key in outputs]
        device = given.pop("host_device", None) or device_for(given[ports[0].name])
        config, codegen = given.pop("config", None), given.pop("codegen", None)
        run_op(op, _in_lines(given), device, config, "llvm" if codegen is None else codegen)
        return list(map(given.get, made))

    backward = None
    if name in _formulas and overload != "into":
        function, regardless, unread = _formulas[name]
        names = [*(port.name for port in ports), *keywords]
        backward = Backward(
            f"rocke::{name}", function, names, outputs, (*regardless, "config"), unread
        )
    title = f"rocke::{name}.{overload}".removesuffix(".default")
    fake = partial(results_of, name)
    recording = _recording_forms.get(name) if overload == "default" else None
    define(title, arguments, len(outputs), run, fake, backward, direct=True, recording=recording)


def results_of(name: str, given: dict[str, Any]) -> list[Tensor | None]:
    """Empty tensors like those that the op would make."""
    op, outputs = with_outputs(name)
    like = next(iter(given.values()))
    forms = result_forms(op, {k: v for k, v in _in_lines(given).items() if k not in _LAUNCH})
    made = {key: like.new_empty(shape, dtype=torch_dtype(dtype)) for key, shape, dtype in forms}
    return list(map(made.get, outputs))


def call(name: str, arguments: dict[str, Any], *tensors: Tensor | None) -> Any:
    """What torch.ops.rocke.NAME gives, but past the dispatcher where nothing would notice.

    `tensors` are all of those among the arguments.
    """
    if not unobserved(tensors):
        present = {key: value for key, value in arguments.items() if value is not None}
        return overload_for(name, present)(**present)
    op, outputs = with_outputs(name)
    made = run_op(op, arguments, device_for(tensors[0]))
    return made.get(outputs[0]) if len(outputs) == 1 else tuple(map(made.get, outputs))


def record(call: Invocation) -> dict[str, Tensor]:
    """Makes a call of rocke.ops, while torch.compile traces it, through torch.ops.rocke."""
    op, options = call.operation, dict(call.options)
    options.pop("batch_invariant", None)  # the mode counts when the graph runs
    if unknown := options.keys() - dict(op.options).keys():
        raise TypeError(f"{op.name} takes no argument {min(unknown)}.")
    for name, kind in op.options:
        if kind == "type" and name in options:
            short = dtype_name(options[name])
            # PyTorch names 4-bit floats only in pairs.
            options[name] = torch_dtype("fp4e2m1x2" if short == "fp4e2m1" else short)
        elif kind == "integers" and isinstance(options.get(name), (int, torch.SymInt)):
            options[name] = [options[name]]
        elif name == "epilogue" and name in options:
            options[name] = one_line(options[name])
    written = [port.name for port in op.ports if port.role != "input" and port.name in call.arrays]
    for name, value in (call.arrays | options).items():
        if isinstance(value, Tensor):
            check_gradient(value, name, name in written)
    on_host = next(iter(call.arrays.values())).is_cpu
    device = devices.device(call.device).name if on_host or call.device else None
    overload, outputs = overload_for(op.name, call.arrays), with_outputs(op.name)[1]
    launch = dict(zip(_LAUNCH, (call.config, call.codegen, device)))
    with torch.no_grad():
        results = overload(**call.arrays, **options, **launch)
    made = zip(outputs, [results] if len(outputs) == 1 else results or ())
    return {name: result for name, result in made if result is not None}
