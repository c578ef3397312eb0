"""Mixture of experts: routing, sorting and the fused layer. The host never reads the routing."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array, dtype_name
from rocke.ops._common import Launch, run
from rocke.ops._gemm import format_options

# An array, or keywords of gemm such as `rocke.quantize.from_gptq` gives.
Weights = Array | Mapping[str, Any]


def topk_softmax(
    logits: Array, k: int, *, renormalize: bool = False, **how: Unpack[Launch]
) -> tuple[Array, Array]:
    """(weights, ids): the k largest of the softmax over the last axis, largest first.

    The weights are float32, and with `renormalize` they sum to 1. The ids are int32, and always
    distinct and valid: of equal logits the first wins, and NaN comes last. A row whose softmax is
    NaN has NaN for its weights.
    """
    return run("topk_softmax", locals())


def moe_sort(topk_ids: Array, experts: int, **how: Unpack[Launch]) -> tuple[Array, Array, Array]:
    """(order, rows, sizes), all int32: a stable sort of the tokens' choices by expert.

    `order` holds flat indices into `topk_ids`; those whose id is outside [0, experts) come last.
    `rows` has the shape of `topk_ids`, and says where each is in `order`, or -1 for such an id.
    `sizes` counts the choices of each expert, as `grouped_gemm` takes them.
    """
    return run("moe_sort", locals())


class _Keywords(Launch, total=False):
    """The rarer ones."""

    interleaved: bool
    gate_alpha: float | None
    gate_limit: float | None
    zero_gate_up: Array | None
    zero_down: Array | None
    columns_gate_up: Array | None
    columns_down: Array | None
    group_size: int | None
    quantize_dtype: Any
    shared_gate_up: Weights | None
    shared_down: Weights | None
    shared_logits: Array | None
    residual: Array | None
    shared_scale_gate_up: Array | None
    shared_scale_down: Array | None
    shared_zero_gate_up: Array | None
    shared_zero_down: Array | None
    shared_bias_gate_up: Array | None
    shared_bias_down: Array | None
    shared_columns_gate_up: Array | None
    shared_columns_down: Array | None


_KEYWORDS = _Keywords.__optional_keys__


def fused_moe(
    x: Array,
    w_gate_up: Weights,
    w_down: Weights,
    topk_weights: Array,
    topk_ids: Array,
    *,
    activation: str = "swiglu",
    bias_gate_up: Array | None = None,
    bias_down: Array | None = None,
    w_format: Any = None,
    scale_gate_up: Array | None = None,
    scale_down: Array | None = None,
    quantize: bool | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[_Keywords],
) -> Array:
    """For each token, the weighted sum over its experts of down(activation(gate(x)) * up(x)).

    docs/experts.md has the details.

    Args:
        x: [T, H], float16 or bfloat16.
        w_gate_up: [E, 2I, H], the gate's rows first. Of x's type, or of 8 bits or fewer.
        w_down: [E, H, I], likewise. Any weight may also be the keywords of `gemm` that
            `rocke.quantize` gives, which bring its format, scales and zero points.
        topk_weights, topk_ids: [T, k]. An id outside [0, E) is skipped, whatever its weight.
        activation: "swiglu", "geglu", "geglu_tanh", or gpt-oss's "swiglu_clamped". With "relu",
            "relu2", "gelu", "gelu_tanh" or "silu" there is no gate, and w_gate_up is [E, I, H].
        interleaved: the gate has the even rows of w_gate_up, and up the odd ones.
        gate_limit: the gate is at most this, and up within this of zero. It is 7 for
            "swiglu_clamped", which is gate * sigmoid(gate_alpha * gate) * (up + 1).
        gate_alpha: 1.702 by default.
        bias_gate_up, bias_down: [E, 2I] and [E, H].
        w_format: as `gemm`'s b_format, or a pair of such for w_gate_up and w_down.
        scale_gate_up, scale_down: for narrow weights [E, N, K], factors [E, rows, groups], where
            rows is N, N/128 or 1, and a row has one group or equal ones.
        zero_gate_up, zero_down: subtracted from integers, in the shape of their scales.
        columns_gate_up, columns_down: [E, H] and [E, I], as `gemm`'s a_columns.
        group_size: the weights of a row that share a scale, where the shapes leave it open.
        quantize: whether the inputs of both products are quantised too. By default they are if the
            weights are 8-bit floats.
        quantize_dtype: what to, if not the weights' type. MXFP4 weights also take "fp8e4m3".
        shared_gate_up, shared_down: [2S, H] and [H, S], an expert that every token takes. Its
            other tensors have the names above after "shared_", and no axis E.
        shared_logits: [T]. The shared expert's result is multiplied by their sigmoid.
        residual: [T, H], added to the result. It may be `out` itself.
    """
    return run("fused_moe", in_terms_of_layer(locals()), _KEYWORDS)


# Each with the start of its format's option.
_MATRICES = {
    "w_gate_up": "w",
    "w_down": "down",
    "shared_gate_up": "shared_gate_up",
    "shared_down": "shared_down",
}
# The start of the layer's name for each of gemm's tensors.
_TENSORS = {"scale_b": "scale_", "zero_b": "zero_", "a_columns": "columns_"}


def _spelled(named: Any) -> str:
    return str(named) if "w_nested" in format_options("w", named) else dtype_name(named)


def in_terms_of_layer(arguments: dict[str, Any]) -> dict[str, Any]:
    """With an array for each weight, and an option for each format."""
    how, named = arguments.get("how", {}), arguments.get("w_format")
    formats = list(named) if isinstance(named, tuple | list) else [named, named]
    if len(formats) != 2:
        raise TypeError(f"w_format is one format or a pair of them, not {named!r}.")

    arguments |= {"w_format": None} | format_options("w", formats[0])
    if formats[1] != formats[0]:
        arguments |= format_options("down", formats[1])

    def put(name: str, value: Any, port: str) -> None:
        if how.pop(name, None) is not None or arguments.get(name) is not None:
            raise TypeError(f"{name} is given, but {port} brings its own.")
        arguments[name] = value

    groups = {}
    for i, (port, prefix) in enumerate(_MATRICES.items()):
        if not isinstance(how.get(port, arguments.get(port)), Mapping):
            continue
        given = how.pop(port) if port in how else arguments[port]
        given = {key: value for key, value in given.items() if value is not None}
        if unknown := given.keys() - {"b", "b_format", "block_b", *_TENSORS}:
            raise TypeError(f"{port} has {min(unknown)}, which a layer of experts does not take.")
        for key in {"b"} | given.keys() & {"scale_b", "zero_b"}:
            if getattr(given.get(key), "ndim", 0) < 2:
                raise TypeError(f"{port} needs its {key} as an array of two or more axes.")
        arguments[port] = given["b"].swapaxes(-1, -2)
        start, end = ("", port[2:]) if i < 2 else ("shared_", port[7:])
        for key in given.keys() & _TENSORS:
            table = given[key] if key == "a_columns" else given[key].swapaxes(-1, -2)
            put(start + _TENSORS[key] + end, table, port)
        if "block_b" in given and "scale_b" in given and given["scale_b"].shape[-2] > 1:
            groups[port] = given["block_b"][0]
        if own := given.get("b_format"):
            if i < 2 and formats[i] and _spelled(formats[i]) != _spelled(own):
                raise TypeError(f"{port} is in {own}, but w_format says {formats[i]}.")
            arguments |= format_options(prefix, own)
    # The shapes tell any power of two. Any other size holds for the whole layer.
    stated = how.get("group_size", arguments.get("group_size"))
    if size := stated or next((each for each in groups.values() if each & (each - 1)), None):
        for port, group in groups.items():
            if group != size:
                raise ValueError(f"{port} has groups of {group}, but the layer's are of {size}.")
        how.pop("group_size", None)
        arguments["group_size"] = size
    return arguments
