"""The gradients of the causal convolution."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def causal_conv1d_backward(
    dout: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
    frozen: bool = False,
    dx: Array | None = None,
    dw: Array | None = None,
    dbias: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """(dx, dw), and then dbias if there is a bias, for a call of `causal_conv1d` with no state.

    The sums have a fixed order, so every run gives the same bits.

    Args:
        dout: the gradient of the result.
        frozen: `w` and `bias` need no gradient, and the result is dx alone.
        dw, dbias: these may be of any float type. By default they have those of `w` and `bias`.
    """
    return run("causal_conv1d_backward", locals())
