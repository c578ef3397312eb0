"""Unquantised linear layers and gated activations, as subclasses of vLLM's own."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from rocke.vllm import _calls
from rocke.vllm._calls import FLOATS
from rocke.vllm._support import replace_class, takes


class _Product:
    """The weight stays [N, K], as it was loaded."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM would pad or repack it for its own kernels."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _calls.product(x, layer.weight.t(), bias=bias, invariant=envs.VLLM_BATCH_INVARIANT)


class RockeLinearMethod(_Product, linear.UnquantizedLinearMethod):
    pass


class RockeEmbeddingMethod(_Product, UnquantizedEmbeddingMethod):
    """Its product gives the logits. The look-up stays vLLM's."""


_METHODS = {
    linear.UnquantizedLinearMethod: RockeLinearMethod,
    UnquantizedEmbeddingMethod: RockeEmbeddingMethod,
}


def _with_our_method(base: type, what: str) -> type:
    def initialise(self: Any, *args: Any, **keywords: Any) -> None:
        base.__init__(self, *args, **keywords)  # type: ignore[misc]
        method = type(self.quant_method)
        if method not in _METHODS:
            return  # vLLM's table of back ends says which kernel such a layer has
        config = get_current_vllm_config_or_none()
        backend = "auto" if config is None else config.kernel_config.linear_backend
        reason = None if backend == "auto" else f"--linear-backend is {backend}"
        if self.weight.dtype not in FLOATS:
            reason = f"they hold {self.weight.dtype}"
        if takes(what, reason):
            self.quant_method = _METHODS[method]()

    name = f"Rocke{base.__name__}"
    return type(name, (base,), {"__init__": initialise, "__module__": __name__})


def replace_linear_layers() -> None:
    for base in vars(linear).values():
        is_layer = isinstance(base, type) and issubclass(base, linear.LinearBase)
        if is_layer and base is not linear.LinearBase:
            replace_class(base, _with_our_method(base, "unquantised linear layers"))
    # Some models take their logits from the embedding itself.
    for base in (ParallelLMHead, VocabParallelEmbedding):
        replace_class(base, _with_our_method(base, "the logits of unquantised heads"))


class RockeSiluAndMul(SiluAndMul):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        takes("SiLU gates")

    def forward(self, x: Tensor) -> Tensor:
        return _calls.gated("swiglu", x) if x.dtype in FLOATS else super().forward(x)


class RockeGeluAndMul(GeluAndMul):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        takes("GELU gates")

    def forward(self, x: Tensor) -> Tensor:
        function = "geglu_tanh" if self.approximate == "tanh" else "geglu"
        return _calls.gated(function, x) if x.dtype in FLOATS else super().forward(x)


def replace_activations() -> None:
    replace_class(SiluAndMul, RockeSiluAndMul)
    replace_class(GeluAndMul, RockeGeluAndMul)
