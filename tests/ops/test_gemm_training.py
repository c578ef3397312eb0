"""The products of a training step: those that meet an MLP's activation, and a b in several rows."""

import numpy as np
import pytest

import rocke
import rocke.catalogue
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from helpers.devices import EMULATED
from helpers.products import one_in_turn, seeded
from rocke import reference
from rocke.ops import explain, gemm, gemm_activation, gemm_activation_backward

ARCHES = ["gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a"]
ACTIVATIONS = ["swiglu", "gelu", "geglu_tanh", "relu2", "geglu", "silu", "relu", "gelu_tanh"]


def wgmma(rows, columns, more=""):
    groups = 1 if "teams=2" in more else min(rows // 64, 2)
    return (
        f"tile={rows}x{columns}x64 waves={groups}x1 atom=64x{columns}x16 schedule=specialized "
        f"copy=tma stages=4 store=tma persistent=yes band=4 {more}"
    )


def tilings(device):
    if device not in EMULATED:
        return [
            "atom=16x8x16 tile=32x64x32",
            wgmma(128, 256, "cluster=2 waves_load=yes"),
            wgmma(128, 192, "teams=2 cluster=2 waves_load=yes"),
            wgmma(64, 192, "teams=2 waves_load=yes"),
            wgmma(128, 128, "teams=2"),
            wgmma(64, 128, "store=direct"),
        ]
    last = "schedule=pingpong persistent=yes" if "gfx9" in device else "persistent=yes"
    return ["tile=32x64x32 band=2", f"tile=64x64x32 store=direct {last}"]


def sizes(device, turn):
    """On a GPU, with several tiles for each workgroup."""
    return [(70, 72, 40), (33, 45, 50)][turn % 2] if device in EMULATED else (1100, 4104, 72)


def check_forward(device, a, b, out, kept, config=None, **keywords):
    gemm_activation(a, b, out=out, preactivation=kept, device=device, config=config, **keywords)
    assert reference.gemm_activation_error(out, kept, a, b, **keywords) <= 1, config


def check_backward(device, a, b, kept, gradient, again, config=None, **keywords):
    x = kept.copy()
    outputs = {"dpreactivation": gradient, "activated": again}
    gemm_activation_backward(a, b, kept, **outputs, device=device, config=config, **keywords)
    assert reference.gemm_activation_backward_error(gradient, a, b, x, **keywords) <= 1, config
    if again is not None:
        assert reference.elementwise_error(again, keywords["activation"], x) <= 1, config


@pytest.mark.parametrize("gated", [True, False])
def test_the_forward_epilogue_keeps_what_it_activates(device, gated):
    for turn, tiling in enumerate(tilings(device)):
        random, dtype, (m, n, k) = seeded(tiling), [BF16, F16][turn % 2], sizes(device, turn)
        a = strided(normal(random, (m, k), dtype))
        b = tuple(strided(normal(random, (n, k), dtype)).T for _ in range(1 + gated))
        bias = (normal(random, n, dtype), None)[: 1 + gated]
        out, kept = nans((m, n), dtype), nans((m, n * (1 + gated)), dtype)
        config = f"{tiling} fused=yes" + " joined=yes" * gated
        activation = "swiglu" if gated else "gelu_tanh"
        check_forward(device, a, b, out, kept, config, activation=activation, bias=bias, alpha=0.25)
        assert only_wrote_inside(out) and only_wrote_inside(kept), config


@pytest.mark.parametrize("gated", [True, False])
def test_the_backward_epilogue_matches_float64(device, gated):
    for turn, tiling in enumerate(tilings(device)):
        random, dtype, (m, n, k) = seeded(tiling), [BF16, F16][turn % 2], sizes(device, turn)
        a, b = (strided(normal(random, shape, dtype)) for shape in ((m, k), (k, n)))
        kept = strided(normal(random, (m, n * (1 + gated)), dtype))
        gradient = kept if turn % 2 else nans(kept.shape, dtype)
        again = nans((m, n), dtype) if (turn + gated) % 3 else None
        activation = "swiglu" if gated else "gelu_tanh"
        config = f"{tiling} fused=yes"
        check_backward(device, a, b, kept, gradient, again, config, activation=activation)
        assert only_wrote_inside(gradient) and (again is None or only_wrote_inside(again)), config


@pytest.mark.parametrize("turn", range(len(ACTIVATIONS)))
def test_both_passes_take_every_activation_and_any_strides(device, turn):
    one_in_turn(device, turn)
    random, activation = seeded(turn), ACTIVATIONS[turn]
    dtype, width = [BF16, F16, np.float32][turn % 3], 2 if "glu" in activation else 1

    def placed(*shape):
        values = normal(random, shape, dtype)
        return scattered(random, values) if turn % 4 == 1 else strided(values)

    x, up, dy, down = placed(2, 19, 24), placed(24, 21 * width), placed(2, 19, 9), placed(9, 21)
    out, kept, gradient = placed(2, 19, 21), placed(2, 19, 21 * width), placed(2, 19, 21 * width)
    check_forward(device, x, up, out, kept, activation=activation)
    check_backward(device, dy, down, kept, gradient, out, activation=activation)


def test_the_reference_is_the_derivative_and_its_bound_is_tight():
    random = seeded(0)
    a, b, x = (normal(random, shape, BF16) for shape in ((9, 16), (16, 12), (9, 24)))
    exact = reference.gemm_activation_backward(a, b, x, activation="swiglu")
    dout, step = reference.gemm(a, b), random.standard_normal(x.shape) * 1e-6
    ends = [reference.elementwise("swiglu", x.astype(np.float64) + s) for s in (step, -step)]
    assert np.isclose((exact * step).sum(), (dout * (ends[0] - ends[1])).sum() / 2, 1e-6, 0)
    for factor, right in ((1, True), (1.02, False)):
        result = (exact * factor).astype(BF16)
        error = reference.gemm_activation_backward_error(result, a, b, x, activation="swiglu")
        assert (error <= 1) == right


def test_empty_products_are_activated_too(device):
    bias = np.array([-1, 2], F16)
    a, b = np.zeros((3, 0), F16), np.zeros((0, 2), F16)
    out, kept = gemm_activation(a, b, bias=bias, activation="relu", device=device)
    assert out.tolist() == [[0, 2]] * 3 and kept.tolist() == [[-1, 2]] * 3
    assert not gemm_activation_backward(a, b, kept, activation="relu", device=device).any()
    none = gemm_activation(b, kept.T, activation="relu", device=device)
    assert [each.shape for each in none] == [(0, 3)] * 2


def test_a_row_does_not_depend_on_its_batch(device):
    one_in_turn(device, 1)
    random = seeded(0)
    a, b = normal(random, (40, 96), BF16), normal(random, (96, 32), BF16)
    with rocke.batch_invariant():
        results = []
        for rows in (a, a[:1]):
            out, kept = gemm_activation(rows, b, activation="gelu", device=device)
            back = gemm_activation_backward(rows, b, kept, activation="gelu", device=device)
            results.append([each[0].tobytes() for each in (out, kept, back)])
    assert results[0] == results[1]


@pytest.mark.parametrize("arch", ARCHES)
def test_the_products_of_a_large_mlp_are_one_launch_each(arch):
    x, kept = np.zeros((4, 1024, 1024), BF16), np.zeros((4, 1024, 8192), BF16)
    up, down = np.zeros((4096, 1024), BF16), np.zeros((1024, 4096), BF16)
    for plan in (
        explain(gemm_activation, x, (up.T, up.T), activation="swiglu", arch=arch),
        explain(gemm_activation_backward, x, down, kept, activation="swiglu", arch=arch),
    ):
        assert len(plan.specs) == 1, plan.config
    assert "joined=yes" in explain(gemm, kept, up, b_below=(up,), arch=arch).config


def test_every_fused_candidate_fits_hopper():
    for op in ("gemm_activation", "gemm_activation_backward"):
        problem = rocke.catalogue.problem(op, m=768, n=96, k=64)
        fused = [
            each.config
            for each in problem.plan("sm_90a").candidates
            if "fused=yes" in each.config and not each.obstacle
        ]
        assert fused and all(problem.replace(config=each).plan("sm_90a").specs for each in fused)


def test_wrong_calls_are_refused():
    a, odd = np.zeros((8, 8), F16), np.zeros((8, 7), F16)
    for op, arrays, keywords, reason in (
        (gemm_activation, (a, a), {"activation": "none"}, "needs activation"),
        (gemm_activation, (a, odd), {"activation": "swiglu"}, "there are 7"),
        (gemm_activation, (a, a.astype(BF16)), {"activation": "relu"}, "b holds bfloat16"),
        (gemm_activation, (a, (a, a, a)), {"activation": "relu"}, "1 to 2 arrays"),
        (
            gemm_activation,
            (a, a),
            {"activation": "relu", "config": "fused=yes sliced=yes"},
            "tiled",
        ),
        (gemm_activation_backward, (a, a, a), {"activation": "swiglu"}, r"\(8, 16\)"),
        (gemm, (a, a), {"b_below": (a,)}, "16 rows"),
        (gemm, (a, a[:4]), {"b_below": (odd[:4],)}, "only their rows"),
        (gemm, (a, (a[:4], a[:4])), {"b_below": (a[:4],)}, "does not go with b1"),
        (gemm, (a, a[:4]), {"b_below": (a[:4],), "config": "joined=yes"}, "would meet two"),
    ):
        with pytest.raises((ValueError, TypeError), match=reason):
            explain(op, *arrays, **keywords, arch="gfx942")


def test_each_step_reads_the_b_that_holds_it(device):
    for turn, tiling in enumerate(tilings(device)):
        random, depths = seeded(tiling), [(128, 64, 40), (64, 72)][turn % 2]
        a = strided(normal(random, (70, sum(depths)), BF16))
        b, *below = (
            strided(normal(random, (72, k), BF16)).T
            if turn % 2
            else strided(normal(random, (k, 72), BF16), (72 + k, 1))
            for k in depths
        )
        split = " split_k=2" * (turn == 0)
        out = nans((70, 72), BF16)
        gemm(a, b, b_below=below, out=out, device=device, config=f"{tiling}{split} joined=yes")
        assert reference.gemm_error(out, a, b, b_below=below) <= 1, tiling


@pytest.mark.parametrize(("batch", "depths"), [((), (5, 0, 30)), ((2,), (16, 9))])
def test_any_other_b_below_is_copied(device, batch, depths):
    one_in_turn(device, len(batch))
    random = seeded(depths)
    a = normal(random, (2, 7, sum(depths)), F16)
    b, *below = (normal(random, (*batch, 11, k), F16).swapaxes(-1, -2) for k in depths)
    out = gemm(a, b, b_below=below, activation="relu", device=device)
    assert reference.gemm_error(out, a, b, b_below=below, activation="relu") <= 1
