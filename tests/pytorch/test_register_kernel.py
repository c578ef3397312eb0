"""A kernel of the user's own as an op."""

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import rocke.lang as rk  # noqa: E402
from helpers.autograd import assert_same_gradients, randn  # noqa: E402
from rocke.torch import register_kernel  # noqa: E402

LIKE_X = {"out": lambda x: torch.empty_like(x)}


@rk.kernel
def times(
    x: rk.Tensor[1], y: rk.Tensor[1], out: rk.Tensor[1], by: float = 1.0, BLOCK: rk.Const[int] = 256
):
    for at in rk.tiles(out.shape, BLOCK):
        out.store(at, x.load(at, BLOCK) * y.load(at, BLOCK) * by)


@rk.kernel
def split(x: rk.Tensor[1], low: rk.Tensor[1], high: rk.Tensor[1], shift: int):
    for at in rk.tiles(x.shape, 256):
        low.store(at, x.load(at, 256) - shift)
        high.store(at, x.load(at, 256) + shift)


def gradients(grad_out, x, y, by):
    return {"x": product(grad_out, y, by), "y": product(grad_out, x, by)}


product = register_kernel("rocke_test::product", times, outputs=LIKE_X, backward=gradients)


@pytest.mark.parametrize("keywords", [{}, {"by": 3.0}, {"BLOCK": 512}])
def test_the_op_has_the_kernels_defaults_and_the_users_gradients(place, keywords):
    assert_same_gradients(
        lambda x, y: torch.ops.rocke_test.product(x, y, **keywords),
        lambda x, y: x * y * keywords.get("by", 1),
        randn(place, 300),
        randn(place, 300),
    )


def test_the_op_compiles_with_its_gradients(place, compiled):
    function = compiled(lambda x, y: product(x + 1, y, 2.0))
    assert_same_gradients(
        function, lambda x, y: (x + 1) * y * 2, randn(place, 300), randn(place, 300)
    )


def test_an_op_may_have_several_results_and_no_gradient(place):
    op = register_kernel(
        "rocke_test::split", split, outputs=dict.fromkeys(["low", "high"], LIKE_X["out"])
    )
    x = torch.arange(10.0, device=place, requires_grad=True)
    low, high = op(x, 2)
    assert torch.equal(low, x - 2) and torch.equal(high, x + 2)
    with pytest.raises(NotImplementedError, match="rocke_test::split has no gradient"):
        low.sum().backward()


def test_a_write_in_place_is_seen_by_the_compiler_and_by_autograd(place, compiled):
    into = register_kernel("rocke_test::into", times, mutates=["out"])

    def function(x, out):
        before = out + 1
        into(x, x, out)
        return before + out

    x, out = torch.arange(10.0, device=place), torch.ones(10, device=place)
    assert torch.equal(compiled(function)(x, out), x * x + 2) and torch.equal(out, x * x)
    saves_out = randn(place, 10, dtype=torch.float32) * out
    into(x, x, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saves_out.sum().backward()


def test_a_write_that_was_not_declared_is_refused_before_it_happens(place):
    op = register_kernel("rocke_test::undeclared", split, outputs={"low": LIKE_X["out"]})
    high = torch.zeros(10, device=place)
    with pytest.raises(ValueError, match="writes to high. Name it in outputs= or mutates="):
        op(torch.ones(10, device=place), high, 2)
    assert not high.any()


def test_a_gradient_that_backward_leaves_out_is_refused(place):
    op = register_kernel(
        "rocke_test::partial", times, outputs=LIKE_X, backward=lambda grad_out: {"x": grad_out}
    )
    with pytest.raises(NotImplementedError, match="gives no gradient for y"):
        op(randn(place, 300), randn(place, 300)).sum().backward()


def test_a_learned_scalar_is_refused_and_a_constant_one_is_read(place):
    x, learned = torch.ones(8, device=place), torch.tensor(3.0, requires_grad=True)
    for op in (product, torch.ops.rocke_test.product):
        for call in (partial(op, x, x, learned), partial(op, x, y=x, by=learned)):
            with pytest.raises(NotImplementedError, match="no gradient for by"):
                call()
        assert torch.equal(op(x, x, learned.detach()), 3 * x)


def test_a_tangent_is_refused(place):
    x = torch.ones(8, device=place)
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(product, (x, x), (x, x))


def test_an_op_that_mutates_refuses_tensors_that_need_a_gradient(place):
    into = register_kernel("rocke_test::into_learned", times, mutates=["out"])
    x, learned = torch.ones(8, device=place), randn(place, 8, dtype=torch.float32)
    for name, arguments in {"out": (x, x, learned * 2), "y": (x, learned, x.clone())}.items():
        with pytest.raises(NotImplementedError, match=f"no gradient, but {name} requires one"):
            into(*arguments)
    with torch.no_grad():
        into(x, x, learned)
    assert torch.equal(learned, x)


def test_the_op_passes_pytorchs_own_checks(place):
    inputs = (randn(place, 8), randn(place, 8), 2.0)
    assert set(torch.library.opcheck(product, inputs).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "kernel", "keywords", "cause"),
    [
        ("add", times, {"outputs": LIKE_X}, "named like"),
        ("rocke_test::product", times, {"outputs": LIKE_X}, "already has an op"),
        ("rocke_test::bad", print, {"outputs": LIKE_X}, "under @rocke.lang.kernel"),
        ("rocke_test::bad", times, {}, "say what the kernel writes"),
        ("rocke_test::bad", times, {"mutates": ["by"]}, "by does not fit"),
        ("rocke_test::bad", times, {"outputs": {"out": lambda z: z}}, "takes z, but may name only"),
        (
            "rocke_test::bad",
            times,
            {"mutates": ["out"], "backward": gradients},
            "cannot have a backward",
        ),
    ],
)
def test_a_bad_registration_is_refused(name, kernel, keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        register_kernel(name, kernel, **keywords)
