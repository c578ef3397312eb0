"""torch.ops.rocke has each op of the registry, with a true schema and true shapes."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental import symbolic_shapes  # noqa: E402

import rocke.torch  # noqa: E402
from rocke import _native, catalogue  # noqa: E402
from rocke._arrays import numpy_dtype, torch_dtype  # noqa: E402
from rocke.catalogue import problem  # noqa: E402
from rocke.catalogue._problem import Data  # noqa: E402

OPS = _native.operation_names()


def smallest(op):
    def elements(each):
        return sum(math.prod(tensor.shape) for tensor in each.inputs(Data(None)).values())

    device = rocke.device("emu:gfx942")
    family = catalogue.families()[catalogue.kinds()[op].__module__.rpartition(".")[2]]
    found = [each for each in family.selftest_problems(device) if each.op == op]
    usable = (each for each in found if not each.config and "8e" not in str(each))
    return min((each for each in (*usable, problem(op)) if elements(each)), key=elements)


def options_of(each):
    kinds = dict(_native.operation(each.op).options)
    forms = {"type": torch_dtype, "integers": lambda value: np.ravel(value).tolist()}
    return {k: forms.get(kinds[k], lambda same: same)(v) for k, v in each.options().items()}


def to_torch(array, place):
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.to(place).view(torch_dtype(array.dtype))


def to_numpy(tensor):
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
    return bits.view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))


@pytest.mark.parametrize("op", OPS)
def test_each_is_right_and_passes_pytorchs_own_checks(place, op):
    each = smallest(op)
    packet, options = getattr(torch.ops.rocke, op), options_of(each)
    inputs = {n: to_torch(a, place) for n, a in each.inputs(Data(np.random.default_rng(0))).items()}
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(packet.default, (), inputs | options, test_utils=checks)

    results = packet(**inputs, **options)
    names = [port.name for port in _native.operation(op).ports if port.role == "output"]
    made = zip(names, results if isinstance(results, tuple) else [results])
    outputs = {name: tensor for name, tensor in made if tensor is not None}
    assert each.error({n: to_numpy(t) for n, t in (inputs | outputs).items()}) <= 1
    blank = {name: torch.zeros_like(tensor) for name, tensor in outputs.items()}
    torch.library.opcheck(packet.into, (), inputs | blank | options, test_utils=checks[:2])


def shapes_of(results):
    return [
        t.shape for t in (results if isinstance(results, tuple) else [results]) if t is not None
    ]


def metas(each):
    tensors = each.inputs(Data(None)).items()
    return {n: torch.empty(t.shape, dtype=torch_dtype(t.dtype), device="meta") for n, t in tensors}


def resized(each):
    for name, value in vars(each).items():
        if type(value) is int:
            yield from (
                (name, each.replace(**{name: n})) for n in (value + 1, value + 8, 2 * value)
            )
        elif name.endswith("shape"):
            yield name, each.replace(**{name: (value[0], value[1] + 1, *value[2:])})


def resized_without_a_new_graph(each):
    """Traces with a symbol for every size. Gives and checks the fields that may then change."""
    op, environment = getattr(torch.ops.rocke, each.op), symbolic_shapes.ShapeEnv(duck_shape=False)
    first = metas(each)
    with FakeTensorMode(shape_env=environment) as mode:
        fakes = {name: mode.from_tensor(tensor) for name, tensor in first.items()}
        symbols = [size.node.expr for t in fakes.values() for size in t.shape if is_symbol(size)]
        places = [is_symbol(size) for t in fakes.values() for size in t.shape]
        traced = shapes_of(op(**fakes, **options_of(each)))
    free = set()
    for name, other in resized(each):
        try:
            tensors = metas(other)
            if tensors.keys() != first.keys():  # the field counts tensors, and is no size
                continue
            wanted = shapes_of(op(**tensors, **options_of(other)))
        except (ValueError, TypeError):
            continue
        sizes = [n for t in tensors.values() for n in t.shape]
        values = dict(zip(symbols, (n for n, symbolic in zip(sizes, places) if symbolic)))
        before = [n for t in first.values() for n in t.shape]
        fixed = all(symbolic or a == b for symbolic, a, b in zip(places, sizes, before))
        guarded = all(guard.expr.xreplace(values) for guard in environment.guards)
        if fixed and guarded and other.options() == each.options():
            free.add(name)
            given = [
                [n.node.expr.xreplace(values) if is_symbol(n) else n for n in s] for s in traced
            ]
            assert given == list(map(list, wanted)), other
    return free


def is_symbol(size):
    return isinstance(size, torch.SymInt)


@pytest.mark.parametrize("op", OPS)
def test_each_follows_symbolic_sizes(op):
    assert resized_without_a_new_graph(problem(op))


@pytest.mark.parametrize(
    ("op", "fields", "free"),
    [
        ("gemm", {"m": 64, "n": 128, "k": 64, "activation": "swiglu", "batch": 2}, "m n k batch"),
        ("gemm", {"m": 96, "n": 384, "k": 256, "dtype": "fp8", "scales": "block"}, "m n k"),
        ("attention", {"batch": 2, "seqlen": 300, "sparsity": 0.5, "bias": True}, "batch seqlen"),
        ("attention", {"batch": 3, "ragged": True}, "batch seqlen heads"),
        ("conv2d", {"size": 20, "stride": 3, "dilation": 2}, "batch size channels filters"),
        ("conv_weight_grad", {"stride": 2, "groups": 4}, "batch size channels filters"),
        ("max_pool", {"stride": 3, "ceil_mode": True}, "batch size channels"),
        ("im2col", {}, "batch size channels"),
        ("moe_sort", {}, "tokens k"),
        ("smooth_quant", {"n": 128, "group": 128}, "m n"),
        ("topk_softmax", {"tokens": 4, "k": 4}, "tokens experts"),
    ],
)
def test_sizes_that_are_tied_divided_or_equal_by_chance_stay_symbols(op, fields, free):
    assert resized_without_a_new_graph(problem(op, **fields)) >= set(free.split())


def test_a_size_that_depends_on_data_is_followed():
    with FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv()):
        x = torch.empty(9, 32, dtype=torch.float16)
        rows = x[x[:, 0] > 0]
        result = torch.ops.rocke.gemm(rows, x.T)
    assert (str(result.shape[0]), result.shape[1]) == (str(rows.shape[0]), 9)


def test_an_axis_that_is_a_symbol_is_guarded(place, compiled):
    traced = compiled(
        lambda x, axis: torch.ops.rocke.reduce(x, function="max", axis=[axis]).shape, dynamic=True
    )
    for shape, axis in [((2, 3, 4, 4), 2), ((2, 3, 4, 4), 3), ((2, 3, 4, 5), 2), ((2, 3, 4, 5), 3)]:
        x = torch.ones(shape, device=place)
        assert traced(x, axis) == x.amax(axis).shape


def test_a_gradient_that_no_formula_covers_is_refused(place):
    x = torch.ones(16, 16, device=place, requires_grad=True)
    for result, cause in [
        (torch.ops.rocke.smooth_quant(x)[1], "rocke::smooth_quant has no gradient"),
        (torch.ops.rocke.gemm(x, x, divisor=2.0), "has no gradient with divisor"),
        (torch.ops.rocke.rms_norm(x, out_dtype=torch.int8)[2], "has no gradient with out_dtype"),
    ]:
        with pytest.raises(NotImplementedError, match=cause):
            result.sum().backward()
    with pytest.raises(NotImplementedError, match="mutates its arguments, so it has no gradient"):
        torch.ops.rocke.gemm(x, x, out=x.detach().clone())


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("gemm", [(8, 16), (16, 24)]),
        ("rms_norm", [(4, 32), (32,)]),
        ("layer_norm", [(4, 32), (32,), (32,)]),
        ("conv1d", [(2, 9, 8), (8, 3, 8)]),
        ("attention", [(1, 8, 2, 32)] * 3),
    ],
)
def test_the_gradients_pass_pytorchs_own_checks_with_no_option_given(place, op, shapes):
    inputs = [torch.randn(shape).to(place, torch.float16).requires_grad_() for shape in shapes]
    torch.library.opcheck(getattr(torch.ops.rocke, op).default, inputs, atol=0.01, rtol=0.01)
