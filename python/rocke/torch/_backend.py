"""torch.compile(backend="rocke").

Dynamo's graph is traced down to ATen's ops and fused. Inductor then compiles that as it would have
compiled the original, with rocke's ops as calls that it does not look into.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.exc import OperatorIssue
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils._pytree import tree_leaves

from rocke.devices import warn
from rocke.torch._fusion import Report, fuse
from rocke.torch._fusion.graph import Left
from rocke.torch._fusion.whole_layers import DECOMPOSITIONS


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """docs/compile.md has the options. Any that is not rocke's is Inductor's."""
    options = dict(options or {})
    rest, tell = options.pop("rest", "inductor"), options.pop("report", False)
    if rest not in ("inductor", "eager"):
        raise ValueError(f'The option rest is "inductor" or "eager", not {rest!r}.')
    if not isinstance(tell, bool) and not callable(tell):
        raise TypeError(f"The option report is True, False or a function, not {tell!r}.")
    settings = {key.replace("-", "_"): each for key, each in options.items()}
    settings = (list_mode_options(mode) if mode else {}) | settings
    if unknown := settings.keys() - torch._inductor.config.get_config_copy().keys():
        raise ValueError(f"{min(unknown)} is no option of rocke's back end or of Inductor.")
    if rest == "eager" and settings:
        raise ValueError(f'{min(settings)} is for Inductor, which rest="eager" does not use.')

    def finish(graph: GraphModule) -> Callable[..., Any]:
        compiled: Callable[..., Any] = graph.forward
        if rest == "inductor":
            # For a line of its log, Inductor 2.11 prints the operands of each op that is new to
            # it, with all their ancestors. That takes twice as long for each fused residual.
            with patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op))):
                compiled = compile_fx(graph, inputs, config_patches=settings)
        if tell:
            (print if tell is True else tell)(report)
        return compiled

    try:
        traced = _traced(module, inputs)
    except Left as reason:
        warn(f"rocke leaves a whole graph to PyTorch: {reason}.")
        report = Report()
        report.left["graph", str(reason)] = 1
        return finish(module)
    report = fuse(traced)
    if not report.fused:
        return finish(module)
    # The trace holds autocast's casts already.
    with torch.no_grad(), torch._C._DisableAutocast():
        compiled = finish(traced)
    if rest == "inductor":
        return compiled

    def run(*args: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return compiled(*args)

    return run


def _traced(module: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    made = [
        node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"
    ]
    if any(getattr(each, "grad_fn", None) for each in tree_leaves(made)):
        raise Left("it records gradients. For inference, call it under torch.no_grad()")
    if any(_is_special(each) for each in inputs):
        raise Left("an input is a tensor subclass, or is sparse or nested")
    if module.state_dict():
        raise Left("it holds tensors that are not its inputs")
    mode = detect_fake_mode(inputs)
    fakes = [mode.from_tensor(each) if isinstance(each, torch.Tensor) else each for each in inputs]
    state = _global_state()
    with torch.set_grad_enabled(state[0]), mode, enable_python_dispatcher():
        # A graph may reshape an input in place. One with no axes may stand for a Python number.
        fakes = [each.detach() if getattr(each, "ndim", 0) else each for each in fakes]
        run = PropagateUnbackedSymInts(module).run
        traced = make_fx(lambda *args: run(*args), DECOMPOSITIONS)(*fakes)
        if _global_state() != state:
            raise Left("it switches gradients or autocast on or off for the code after it")
    # AOTAutograd would take these constants for buffers of the model, and look for their source.
    vars(traced).update(traced._buffers)
    traced._buffers.clear()
    # These tell Inductor which inputs are weights, so that a captured graph does not copy them.
    for old, new in zip(*(each.graph.find_nodes(op="placeholder") for each in (module, traced))):
        new.meta = old.meta | new.meta
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    traced.meta = module.meta | traced.meta
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(module, name):
            setattr(traced, name, getattr(module, name))
    return traced


def _is_special(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return not plain or value.layout != torch.strided or value.is_nested


def _global_state() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
