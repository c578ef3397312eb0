"""Dynamo's graph as ATen's ops on fake tensors, which is what the fusion pass reads.

Such a trace lies below autograd, so it lacks all that only changes gradients. Where gradients are
recorded, the trace gets that back, and autograd can differentiate it as it would the original.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import detect_fake_mode
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.autograd import grad_mode
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rocke.torch._fusion.graph import Left
from rocke.torch._fusion.nodes import name_of
from rocke.torch._fusion.whole_layers import DECOMPOSITIONS
from rocke.torch._library import PLAIN

# The functions of these modules only compute, but for those that change how autograd works.
_COMPUTING = ("torch", "_operator", "math", "builtins", "einops")
_ABOUT_GRADIENTS = (
    "torch._dynamo", "torch.autograd", "torch._C._autograd", "torch._functorch",
    "torch._C._functorch",
)  # fmt: skip
_METHODS_ABOUT_GRADIENTS = {"register_hook", "requires_grad_", "retain_grad", "backward", "detach_"}


def records_gradients(module: GraphModule) -> bool:
    """A call's results do not always tell: x[i] = y has none, and autocast reuses its casts."""

    def examples(nodes: Sequence[Node]) -> list[Any]:
        return list(tree_leaves([each.meta.get("example_value") for each in nodes]))

    enabled, inferring = torch.is_grad_enabled(), 0
    for node in module.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled = node.args[0]
        elif node.target in (grad_mode._enter_inference_mode, grad_mode._exit_inference_mode):
            inferring += 1 if node.target is grad_mode._enter_inference_mode else -1
        elif node.op not in ("placeholder", "output"):
            operands = examples(node.all_input_nodes) if enabled and not inferring else []
            if any(getattr(each, "requires_grad", False) for each in operands):
                return True
            if any(getattr(each, "grad_fn", None) for each in examples([node])):
                return True
    return False


@contextmanager
def rehearsal() -> Iterator[None]:
    """Hides fake tensors from the caller's checkpoint or hooks, and from the search for NaNs."""
    with _disable_saved_tensors_hooks_during_tracing(), torch.autograd.set_detect_anomaly(False):
        yield


def traced(module: GraphModule, inputs: Sequence[Any], training: bool) -> GraphModule:
    """Raises Left if no trace could stand for the graph."""
    if any(_is_special(each) for each in inputs):
        raise Left("an input is a tensor subclass, or is sparse or nested")
    if module.state_dict():
        raise Left("it holds tensors that are not its inputs")
    mode = detect_fake_mode(inputs)
    # They are fake already where DistributedDataParallel has cut the graph into pieces.
    fakes = [mode.from_tensor(x) if isinstance(x, Tensor) and not is_fake(x) else x for x in inputs]
    state = _global_state()
    with torch.set_grad_enabled(state[0]), mode, enable_python_dispatcher():
        trace = _trace(module, [_stand_in(each, training) for each in fakes], training)[0]
        if _global_state() != state:
            raise Left("it switches gradients or autocast on or off for the code after it")
    # These tell Inductor which inputs are weights, so that a captured graph does not copy them.
    for old, new in zip(*(each.graph.find_nodes(op="placeholder") for each in (module, trace))):
        new.meta = old.meta | new.meta
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(module, name):
            setattr(trace, name, getattr(module, name))
    return trace


def _trace(module: GraphModule, fakes: Sequence[Any], training: bool) -> tuple[GraphModule, Any]:
    """The trace, and its fake results."""
    needs = [training and getattr(each, "requires_grad", False) for each in fakes]
    interpreter, results = (_Recording if training else PropagateUnbackedSymInts)(module), []

    def run(*args: Any) -> Any:
        results.append(interpreter.run(*args))
        return results[0]

    trace = proxy_tensor.make_fx(run, DECOMPOSITIONS)(*fakes)
    for node, need in zip(trace.graph.find_nodes(op="placeholder"), needs):
        node.meta["needs_gradient"] = need
    # AOTAutograd would take these constants for buffers of the model, and look for their source.
    vars(trace).update(trace._buffers)
    trace._buffers.clear()
    trace.meta = module.meta | trace.meta
    return trace, results[0]


def _stand_in(fake: Any, training: bool) -> Any:
    """A graph may reshape an input in place. One with no axes may stand for a Python number."""
    if not getattr(fake, "ndim", 0):
        return fake
    own = fake.detach().requires_grad_(training and fake.requires_grad)
    if own.requires_grad and not fake.is_leaf:  # so the graph may write to it
        with torch.enable_grad():
            return torch._C._functions.DelayedError("a trace has no backward pass", 1)(own)
    return own


class _Recording(PropagateUnbackedSymInts):  # type: ignore[misc]
    """Under no_grad it detaches, and it keeps checkpoints and custom functions as single nodes."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._detached: set[StorageWeakRef] = set()
        self._seen: set[Any] = set()  # nodes of autograd's graph

    def run_node(self, node: Node) -> Any:
        if not _only_computes(node):
            name = getattr(node.target, "__name__", node.target)
            raise Left(f"it calls {name}, which may change how gradients are taken")
        return super().run_node(node)

    def placeholder(self, target: Any, args: Any, keywords: Any) -> Any:
        given = super().placeholder(target, args, keywords)
        self._seen.add(getattr(given, "grad_fn", None))
        return given

    def call_function(self, target: Any, args: Any, keywords: Any) -> Any:
        return self._call(super().call_function, target, args, keywords)

    def call_method(self, target: Any, args: Any, keywords: Any) -> Any:
        return self._call(super().call_method, target, args, keywords)

    def _call(self, how: Any, target: Any, *given: Any) -> Any:
        versions, originals = [], {}
        if not torch.is_grad_enabled():
            before, given = given, tree_map_only(Tensor, self._detach, given)
            pairs = zip(tree_leaves(given), tree_leaves(before))
            originals = {id(new): old for new, old in pairs if new is not old}
            tensors = (each for each in tree_leaves(given) if isinstance(each, Tensor))
            versions = [(t, t._version) for t in tensors if _memory(t) in self._detached]
        graph = proxy_tensor.get_proxy_mode().tracer.graph
        last = next(iter(reversed(graph.nodes)), None)
        if isinstance(target, HigherOrderOperator):
            made = _as_one_node(target, *given)
            self._seen.update(getattr(each, "grad_fn", None) for each in tree_leaves(made))
        else:
            made = how(target, *given)
        if any(tensor._version != version for tensor, version in versions):
            raise Left("under no_grad, it writes to a tensor that needs a gradient")
        if self._python_formulas(made) > _library_calls_after(graph, last):
            raise Left(f"{target} has a backward pass of its own that a trace would lose")
        # A call with nothing to do, such as contiguous(), gives back its operand, gradient and all.
        if any(id(each) in originals for each in tree_leaves(made)):
            return tree_map(lambda each: originals.get(id(each), each), made)
        return made

    def _detach(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self._detached.add(_memory(tensor))
        return tensor.detach()

    def _python_formulas(self, made: Any) -> int:
        """How many the last call has added to autograd's graph."""
        count, waiting = 0, [getattr(each, "grad_fn", None) for each in tree_leaves(made)]
        while waiting:
            if (step := waiting.pop()) is not None and step not in self._seen:
                self._seen.add(step)
                count += isinstance(step, BackwardCFunction)
                waiting += [earlier for earlier, _ in step.next_functions]
        return count


def _library_calls_after(graph: torch.fx.Graph, last: Node | None) -> int:
    """Of ops that are not ATen's. Each brings its own formula with it."""
    count = 0
    for node in reversed(graph.nodes):
        if node is last:
            break
        count += "." in name_of(node)
    return count


def _as_one_node(op: HigherOrderOperator, args: Any, keywords: Any) -> Any:
    tracer = proxy_tensor.get_proxy_mode().tracer
    with proxy_tensor.disable_proxy_modes_tracing():
        if op is tag_activation_checkpoint:
            body, made = _trace(args[0], args[1:], True)
            args = (body, *args[1:])
        elif any(_global_state()[1:]):
            raise Left(f"it calls {op.name()} under autocast")
        else:
            made = op(*args, **keywords)

    def proxy(each: Any) -> Any:
        if isinstance(each, GraphModule):
            tracer.root.register_module(tracer.get_fresh_qualname("body"), each)
        return tracer.unwrap_proxy(each)

    node = tracer.create_proxy("call_function", op, *tree_map(proxy, (args, dict(keywords))))
    return proxy_tensor.track_tensor_tree(made, node, constant=None, tracer=tracer)


def _only_computes(node: Node) -> bool:
    if node.op == "call_method":
        return node.target not in _METHODS_ABOUT_GRADIENTS and not node.kwargs.get("requires_grad")
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return True
    module, name = (getattr(node.target, key, None) or "" for key in ("__module__", "__name__"))
    if name in _METHODS_ABOUT_GRADIENTS or node.kwargs.get("requires_grad"):
        return False
    known = not module or module.partition(".")[0] in _COMPUTING
    return name == "_get_data_attr" or (known and not module.startswith(_ABOUT_GRADIENTS))


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_special(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return (
        type(value) not in (*PLAIN, FakeTensor) or value.layout != torch.strided or value.is_nested
    )


def _global_state() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
