"""Code of a user's own in a model, whose result no kernel of rocke gives."""

import torch
import transformers


def register_own_attention():
    attend = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("negated", lambda *a, **k: (-attend(*a, **k)[0], None))
    masks = transformers.AttentionMaskInterface
    masks.register("negated", masks()["sdpa"])
    return "negated"


class Doubling(torch.Tensor):
    """A weight with its own linear layer, as those of quantisers have."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.detach:
                return result.as_subclass(cls)
            return 2 * result if function is torch.nn.functional.linear else result


def doubling(weight):
    return torch.nn.Parameter(weight.detach().as_subclass(Doubling))
