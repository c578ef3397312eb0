"""The emulator checks an assert on run-time values. A GPU goes on."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import skip_unless_served


@rk.kernel
def checked(x, out, n: int, LIMIT: rk.Const[int] = 1000):
    kept = rk.shared(4, rk.i32)
    kept[0] = n
    assert n != 13
    for start in rk.tiles(x.shape[0], 512):
        tile = x.load(start, 512)
        assert tile < LIMIT, f'an "index" reaches {LIMIT}'
        out.store(start, tile + kept[0])
    if rk.thread_id() == 5:
        assert x[0] >= 0, "only one thread looks"


def line_with(text):
    with open(__file__) as source:
        return next(i for i, line in enumerate(source, 1) if text in line)


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize(
    ("place", "value", "n", "message", "source"),
    [
        (0, 0, 1, None, None),
        (0, 0, 13, "n != 13", "assert n"),
        (999, 1000, 1, 'an "index" reaches 1000', "assert tile"),
        (0, -1, 1, "only one thread looks", "assert x[0]"),
    ],
)
def test_a_failure_has_the_authors_line_and_message(
    device, codegen, place, value, n, message, source
):
    skip_unless_served(device, codegen)
    x, out = np.arange(1000, dtype=np.int32), np.zeros(1000, np.int32)
    x[place] = value
    if message is None or not rocke.device(device).emulated:
        checked(x, out, n, device=device, codegen=codegen)
        np.testing.assert_array_equal(out, x + n)
        return
    with pytest.raises(rocke.KernelFault) as caught:
        checked(x, out, n, device=device, codegen=codegen)
    assert caught.value.kind == "assertion"
    assert f'"{message}" from {__file__}:{line_with(source)}' in str(caught.value)


@rk.kernel
def positive(x: rk.Tensor[rk.f32, 1]):
    assert x.load(0, 64, fill=1) > 0, "not positive"


def test_a_kernel_with_no_lds_and_no_effect_is_checked_too():
    positive(np.ones(9, np.float32), device="emu:gfx1201")
    with pytest.raises(rocke.KernelFault, match="not positive"):
        positive(np.float32([1, np.nan]), device="emu:gfx1201")


def test_a_target_with_no_emulator_gets_no_code_for_it():
    assert "store" in str(positive.build("gfx942"))
    assert "store" not in str(positive.build("sm_90a"))


def test_an_assert_is_refused_where_it_would_run_regardless():
    def inverse(n):
        assert n != 0
        return 1 / n

    @rk.kernel
    def wrong(x: rk.Tensor[rk.f32, 1], n: int):
        x[0] = inverse(n) if n != 0 else 0

    with pytest.raises(ValueError, match="may not write, print, assert"):
        wrong.build("gfx942")
