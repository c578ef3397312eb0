"""Rotary embeddings whose frequencies follow the length of the batch: dynamic NTK and LongRoPE.

Transformers chooses those inside the model, by reading the positions. Here the twin's layer takes
its frequencies as one more weight, which the host sets, since it knows the length at every step.
"""

from importlib import import_module
from typing import Any

from torch import Tensor


class Frequencies:
    def __init__(self, layer: Any, layer_type: str | None, kind: str) -> None:
        prefix = "" if layer_type is None else f"{layer_type}_"
        self._config, self._layer_type, self._kind = layer.config, layer_type, kind
        self._original = getattr(layer, f"{prefix}original_inv_freq").cpu().float()
        if kind == "longrope":
            settings = layer.config.rope_parameters
            settings = settings if layer_type is None else settings[layer_type]
            self._trained = settings["original_max_position_embeddings"]
        else:
            self._trained = layer.original_max_seq_len
        self._length = self._trained
        self.values: Tensor = self._original.to(layer._buffers[f"{prefix}inv_freq"].device).clone()
        layer._buffers[f"{prefix}inv_freq"] = self.values

    def follow(self, length: int) -> bool:
        """Sets the values for a step whose longest sequence is so long. True if they changed."""
        length = max(length, self._trained)
        if self._kind == "longrope":
            length = min(length, self._trained + 1)
        if length == self._length:
            return False
        values = self._original
        if length > self._trained:
            compute = import_module("transformers").ROPE_INIT_FUNCTIONS[self._kind]
            values, _ = compute(self._config, seq_len=length, layer_type=self._layer_type)
        self.values.copy_(values, non_blocking=True)
        self._length = length
        return True


def take_over_frequencies(twin: Any) -> list[Frequencies]:
    taken = []
    for layer in twin.modules():
        kinds = getattr(layer, "rope_type", None)
        by_type = kinds if isinstance(kinds, dict) else {None: kinds}
        for layer_type, kind in list(by_type.items()):
            if isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind):
                taken.append(Frequencies(layer, layer_type, kind))
                by_type[layer_type] = "default"
                layer.rope_type = by_type if layer_type is not None else "default"
    return taken
