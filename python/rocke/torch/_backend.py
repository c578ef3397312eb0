"""torch.compile(backend="rocke").

Dynamo's graph is traced down to ATen's ops and fused. Inductor then compiles that as it would have
compiled the original, with rocke's ops as calls that it does not look into. In training,
AOTAutograd differentiates the fused graph, so the backward pass is that of rocke's ops.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.exc import OperatorIssue
from torch.fx import GraphModule

from rocke.devices import warn
from rocke.torch._fusion import Report, fuse
from rocke.torch._fusion.gradient_sums import GradientSums
from rocke.torch._fusion.graph import Left
from rocke.torch._trace import records_gradients, rehearsal, traced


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

    training = records_gradients(module)

    def finish(graph: GraphModule) -> Callable[..., Any]:
        compiled: Callable[..., Any] = graph.forward
        if rest == "inductor":
            if training and torch._inductor.config.post_grad_custom_pre_pass is None:
                settings.setdefault("post_grad_custom_pre_pass", GradientSums())
            # For a line of its log, Inductor 2.11 prints the operands of each op that is new to
            # it, with all their ancestors. That takes twice as long for each fused residual.
            with patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op))):
                compiled = compile_fx(graph, inputs, config_patches=settings)
        elif training:  # a checkpoint in a graph relies on AOTAutograd to repeat its random numbers
            compiled = aot_eager(graph, inputs, bw_compiler=_eager_backward)
        if tell:
            (print if tell is True else tell)(report)
        return compiled

    try:
        with rehearsal():
            trace = traced(module, inputs, training)
    except Left as reason:
        warn(f"rocke leaves a whole graph to PyTorch: {reason}.")
        report = Report()
        report.left["graph", str(reason)] = 1
        return finish(module)
    with rehearsal():
        report = fuse(trace)
    if not report.fused:
        return finish(module)
    # The trace holds autocast's casts already.
    with torch.set_grad_enabled(training), torch._C._DisableAutocast():
        compiled = finish(trace)
    if rest == "inductor" and not torch._C._is_any_autocast_enabled():
        return compiled

    def run(*args: Any) -> Any:
        with torch.set_grad_enabled(training), torch._C._DisableAutocast():
            return compiled(*args)

    return run


def _eager_backward(module: GraphModule, inputs: Sequence[Any]) -> Any:
    GradientSums()(module.graph)
    module.recompile()
    return boxed_nop(module, inputs)
