"""A registered kernel with configs, an optional tensor, and real and function constants."""

import math
from collections.abc import Callable

import pytest

import rocke.lang as rk

torch = pytest.importorskip("torch", exc_type=ImportError)


@rk.kernel(configs=[{"BLOCK": 128}, {"BLOCK": 256}])
def marked(
    x,
    out,
    BLOCK: rk.Const[int],
    bias=None,
    SCALE: rk.Const[float] = 0.5,
    TOP: rk.Const[float] = math.inf,
    THEN: rk.Const[Callable] = rk.relu,
):
    for at in rk.tiles(x.shape, BLOCK):
        y = rk.minimum(THEN(x.load(at, BLOCK) * SCALE), TOP) + BLOCK
        out.store(at, y if bias is None else y + bias.load(at, BLOCK))


def test_the_op_takes_each_kind_of_parameter(monkeypatch):
    from rocke.torch import register_kernel

    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx942")
    op = register_kernel("kinds::marked", marked, outputs={"out": lambda x: torch.empty_like(x)})
    x = torch.tensor([-4.0, 8.0])
    assert op(x).tolist() == [128, 132]
    assert op(x, 256, x.clone(), SCALE=1.0, TOP=5.0, THEN="abs").tolist() == [256, 269]
