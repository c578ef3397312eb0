"""From a model to its program: one trace on fake tensors, checked, and then fused."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rocke.torch._accelerate.loss import Head
from rocke.torch._accelerate.model import accelerate
from rocke.torch._fusion import fuse
from rocke.torch._fusion.memory import is_view
from rocke.torch._fusion.nodes import arguments, name_of
from rocke.torch._generate import attention
from rocke.torch._generate.frequencies import Frequencies, take_over_frequencies
from rocke.torch._generate.nodes import storages_of, tensors_of, written_storages
from rocke.torch._generate.program import Inputs, Program
from rocke.torch._generate.tokenwise import check_tokenwise
from rocke.torch._generate.twin import Survey, make_twin, replace_tensors
from rocke.torch._layers import ForTraining, Swapped, take_off_rocke
from rocke.torch._registries import why_unknown_attention

_tracing = threading.Lock()  # PyTorch's tracer changes global state


@dataclass(frozen=True)
class Traced:
    program: Program
    device: torch.device
    frequencies: list[Frequencies]
    reach: int | None  # the longest sequence for which the traced attention is the model's
    has_windows: bool
    vocabulary: int


def trace(model: Any, survey: Survey) -> Traced:
    try:
        with _tracing:
            return _trace(model, survey)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        if type(error) is not NotImplementedError:
            data = "DataDependent" in type(error).__name__
            failure = f"tracing it failed with {type(error).__name__}: {reason}"
            reason = "it reads a tensor's values on the host" if data else failure
        raise NotImplementedError(
            f"rocke.torch.generate cannot run {type(model).__name__}: {reason}. Use model.generate."
        ) from error


def _trace(model: Any, survey: Survey) -> Traced:
    table = model.get_input_embeddings()
    device = next(iter(table.state_dict().values())).device
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"its weights are on the device {device}")
    for kind in set(map(type, survey.weights)):
        if _computes_by_itself(kind):
            raise NotImplementedError(f"it has weights of the tensor subclass {kind.__name__}")
    twin = make_twin(model)
    accelerate(twin, only=("experts", "linear_attention", "quantized"))
    configs = []
    for module in twin.modules():
        # The fusion pass chooses its own ops for these.
        if Swapped in type(module).__bases__ or isinstance(module, (ForTraining, Head)):
            take_off_rocke(module)
        if hasattr(vars(module).get("config"), "_attn_implementation"):
            configs.append(module.config)
    for reason in filter(None, map(why_unknown_attention, configs)):
        raise NotImplementedError(reason)
    for config in configs:
        config._attn_implementation = attention.NAME
    frequencies = take_over_frequencies(twin)
    weights = [*survey.weights, *(each.values for each in frequencies)]
    traced = _prime_for(survey)

    def integers(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    paging = attention.Paging(integers(1, 2), integers(2), integers(1))

    def forward(inputs: tuple[Tensor, ...], stand_ins: list[Tensor]) -> Tensor:
        ids, positions, paging.table, paging.starts, paging.lengths = inputs
        replace_tensors(twin, dict(zip(map(id, weights), stand_ins)))
        # Without a mask, Transformers would look for sequences in the positions.
        everything = torch.ones((1, traced), dtype=torch.bool, device=device)
        keywords = {"attention_mask": everything, "use_cache": False, "return_dict": True}
        with attention.paged(paging):
            return twin(input_ids=ids[None], position_ids=positions[None], **keywords).logits[0]

    tokens = [integers(traced, dtype=torch.int64) for _ in range(2)]
    make_fx = import_module("torch.fx.experimental.proxy_tensor").make_fx
    module = make_fx(forward, tracing_mode="fake", _allow_non_fake_inputs=True)(
        (*tokens, paging.table, paging.starts, paging.lengths), [each.detach() for each in weights]
    )
    graph = module.graph
    given = list(graph.find_nodes(op="placeholder"))
    inputs, weight_nodes = Inputs(*given[:5]), given[5:]
    _take_weights(module, dict(zip(map(id, weights), weight_nodes)))
    caches = _take_caches(graph, given[-1])
    _drop_padding(graph, traced)
    _count_from_positions(graph, inputs.positions, traced)
    graph.eliminate_dead_code()
    check_tokenwise(graph, traced)
    _check_memory(graph, weight_nodes, caches, device)

    fuse(module)
    for node in graph.nodes:
        _look_up_on_rocke(node)
    _mark_constant_matrices(graph, weight_nodes)
    constants = {node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")}
    program = Program(module.graph, traced, inputs, weight_nodes, caches, constants)
    vocabulary = getattr(table, "num_embeddings", None) or model.config.get_text_config().vocab_size
    reach = paging.chunk or (None if paging.has_windows else _window_of_cache(model.config))
    return Traced(program, device, frequencies, reach, paging.has_windows, vocabulary)


def _window_of_cache(config: Any) -> int | None:
    """Transformers' cache drops the keys outside this window, even if no mask hides them."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None


def _prime_for(survey: Survey) -> int:
    """A number of tokens that divides no number of the model's."""

    def numbers(value: Any) -> Iterator[int]:
        if isinstance(value, (dict, list, tuple)):
            for each in value.values() if isinstance(value, dict) else value:
                yield from numbers(each)
        elif type(value) is int and value:
            yield value

    own = set(numbers([survey.configs, [tuple(each.shape) for each in survey.weights]]))
    primes = (n for n in count(1021) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(each % prime for each in own))


def _computes_by_itself(kind: Any) -> bool:
    """A stand-in for a weight is a plain tensor, and would lose such a class's own ops."""
    own = getattr(kind.__torch_function__, "__func__", None)
    plain = own in (None, Tensor.__torch_function__.__func__)
    return not plain or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _take_weights(module: Any, by_id: dict[int, Node]) -> None:
    """A hook or a wrapped forward may reach the model's own weights, and not the twin's."""
    for node in module.graph.find_nodes(op="get_attr"):
        if (weight := by_id.get(id(getattr(module, node.target)))) is not None:
            node.replace_all_uses_with(weight)
            module.graph.erase_node(node)


def _take_caches(graph: Graph, last_input: Node) -> list[Node]:
    """Makes inputs of the caches, whose forms were not known before the trace."""
    caches: list[Node] = []
    for node in [each for each in graph.nodes if name_of(each) == "rocke.append_attention"]:
        for name in ("k_cache", "v_cache"):
            empty = arguments(node)[name]
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"{name}_{len(caches) // 2}")
            last_input.meta["val"] = empty.meta["val"]
            empty.replace_all_uses_with(last_input)
            graph.erase_node(empty)
            caches.append(last_input)
    return caches


def _drop_padding(graph: Graph, traced: int) -> None:
    """Recurrent layers multiply their input by the mask of padding, which is all ones."""
    ones: set[Node] = set()
    written = written_storages(graph.nodes)
    for node in graph.nodes:
        name = name_of(node)
        copies = is_view(node) or name in ("clone", "_to_copy")
        if name == "ones" or (copies and node.args[0] in ones):
            if not storages_of(node) & written:
                ones.add(node)
        elif name == "mul" and node.args[1] in ones:
            before, after = tensors_of(node.args[0])[0], tensors_of(node)[0]
            same = (before.shape, before.stride(), before.dtype) == (
                after.shape, after.stride(), after.dtype)  # fmt: skip
            if same and not (storages_of(node) | storages_of(node.args[0])) & written:
                node.replace_all_uses_with(node.args[0])


def _count_from_positions(graph: Graph, positions: Node, traced: int) -> None:
    """With no cache, a model that numbers its tokens by itself means their positions."""
    for node in graph.nodes:
        if name_of(node) == "arange" and node.args in ((traced,), (0, traced)):
            node.target, node.args = torch.ops.aten._to_copy.default, (positions,)
            node.kwargs = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}


def _look_up_on_rocke(node: Node) -> None:
    """The first product can then start during the lookup, and no id reads outside the table."""
    if node.target is torch.ops.aten.embedding.default:
        node.target, node.args, node.kwargs = torch.ops.rocke.embedding.default, node.args[:2], {}


def _mark_constant_matrices(graph: Graph, weights: list[Node]) -> None:
    """No step writes a weight, so a product may load its own before the kernel ahead has ended."""
    constant = set().union(*map(storages_of, weights))
    for node in [each for each in graph.nodes if name_of(each) == "rocke.gemm"]:
        given = arguments(node)
        matrices = filter(None, map(given.get, ("b", "b1", "b2", "scale_b", "zero_b")))
        if all(storages_of(each) and storages_of(each) <= constant for each in matrices):
            node.update_kwarg("constant_b", True)


def _check_memory(
    graph: Graph, weights: list[Node], caches: list[Node], device: torch.device
) -> None:
    if not caches:
        raise NotImplementedError("it does not use Transformers' attention interface")
    written = written_storages(graph.nodes)
    for node in filter(lambda each: each.users, weights):
        if (place := node.meta["val"].device) != device:
            raise NotImplementedError(f"its weights are on both {device} and {place}")
        if storages_of(node) & written:
            raise NotImplementedError("it writes to its own parameters or buffers as it runs")
