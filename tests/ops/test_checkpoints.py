"""Quantised checkpoints: their loaders, and gemm on what those give."""

import gguf
import numpy as np
import pytest

from helpers.arrays import BF16, F16
from helpers.checkpoints import KINDS, awq, checkpoint, gguf_tensor, gptq, loaded
from rocke import reference
from rocke.ops import explain, gemm, grouped_gemm, prepack
from rocke.quantize import from_awq, from_gguf, from_gptq
from rocke.reference import gemm_error

NESTED = ("Q4_K", "Q6_K")
LOOP = "tile=32x32x32 waves=2x2"


@pytest.fixture
def random():
    return np.random.default_rng(18)


def meaning(keywords, k):
    return reference.gemm(np.eye(k, dtype=F16), **keywords)


def activations(random, *shape, dtype=BF16):
    return random.standard_normal(shape).astype(dtype)


def check(x, keywords, device, config=None, **more):
    result = gemm(x, **keywords, **more, out_dtype=np.float32, device=device, config=config)
    assert gemm_error(result, x, **keywords, **more) <= 1
    return result


def size_of(arrays):
    return sum(x.nbytes for x in arrays.values() if isinstance(x, np.ndarray))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("experts", [(), (3,)])
def test_a_loader_keeps_every_weight_in_about_as_many_bytes(random, kind, experts):
    loader, tensors, weight = checkpoint(random, (*experts, 768, 40), kind)
    before = {name: np.copy(x) for name, x in tensors.items()}
    keywords = loader(**tensors)
    # The gguf package rounds Q4_K to float32.
    np.testing.assert_allclose(meaning(keywords, 768), weight, rtol=2.0**-24 * (kind == "Q4_K"))
    assert size_of(keywords) <= 1.03 * size_of(tensors)
    assert keywords["b"].strides[-2] == 1 and keywords["b"].strides[-1] % 16 == 0
    for name, x in tensors.items():
        np.testing.assert_array_equal(x, before[name])
        assert not any(np.shares_memory(x, made) for made in keywords.values())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "layer",
    [
        {"size": 160},
        {"size": 64},
        {"size": 64, "reordered": True},
        {"size": 32, "symmetric": True},
    ],
    ids=["one_group", "short_group", "reordered", "symmetric"],
)
def test_gptq_variants(random, bits, version, layer):
    tensors, weight = gptq(random, (160, 24), bits, version=version, **layer)
    keywords = from_gptq(**tensors, version=version)
    np.testing.assert_array_equal(meaning(keywords, 160), weight)
    assert ("a_columns" in keywords) == ("reordered" in layer)
    assert ("zero_b" in keywords) != ("symmetric" in layer)
    if "reordered" not in layer:
        keywords = from_gptq(**tensors | {"g_idx": None}, version=version, group_size=layer["size"])
        np.testing.assert_array_equal(meaning(keywords, 160), weight)


def test_a_gguf_file_loads_by_tensor_or_by_its_bytes(random, tmp_path):
    tensors, weight = gguf_tensor(random, (256, 8), "Q6_K")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("output.weight", tensors["data"], raw_dtype=tensors["tensor_type"])
    writer.add_tensor("norm.weight", np.ones(8, np.float32))
    for write in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{write}_to_file")()
    writer.close()
    output, norm = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    for keywords in (from_gguf(output), from_gguf(output.data.tobytes(), 14, (8, 256))):
        np.testing.assert_array_equal(meaning(keywords, 256), weight)
    with pytest.raises(ValueError, match=r"norm\.weight has the type F32"):
        from_gguf(norm)


def first_set(value):
    def change(x):
        x = x.copy()
        x.flat[0] = value
        return x

    return change


def nan_at(byte):
    def change(x):
        x = x.copy()
        x[1, byte : byte + 2] = 0xFF
        return x

    return change


@pytest.mark.parametrize(
    ("kind", "tensor", "change", "message"),
    [
        ("gptq", "qweight", lambda x: x.astype(np.int64), "holds int64"),
        ("gptq", "qweight", lambda x: x[0], "2 or more axes"),
        ("gptq", "qweight", lambda x: x.tolist(), "not list"),
        ("gptq", "qzeros", lambda x: x[:, :1], "4 or 8 bits"),
        ("gptq", "qzeros", lambda x: x[1:], r"up_proj\.scales needs"),
        ("gptq", "scales", lambda x: x.T, "has shape"),
        ("gptq", "scales", first_set(np.nan), r"nan at \(0, 0\)"),
        ("gptq", "g_idx", first_set(-1), "group -1"),
        ("gptq", "g_idx", first_set(4), "group 4, but there are 4"),
        ("gptq", "g_idx", first_set(2), "as many rows"),
        ("gptq", "g_idx", lambda x: x[1:], "has shape"),
        ("gptq", "g_idx", lambda x: x.astype(np.float32), "holds float32"),
        ("awq", "qweight", lambda x: x[1:], "multiple of 8"),
        ("awq", "qzeros", lambda x: x.T, "has shape"),
        ("awq", "scales", first_set(np.inf), "not finite"),
        ("mxfp4", "blocks", lambda x: x[..., :8], "has shape"),
        ("mxfp4", "scales", first_set(255), "not finite"),
        ("mxfp4", "scales", lambda x: x.astype(F16), "holds float16"),
        ("Q4_0", "data", lambda x: x[:, 1:], "a block of Q4_0 has 18"),
        ("Q8_0", "data", nan_at(34), "not finite"),
        ("Q4_K", "data", nan_at(2), "not finite"),
        ("Q6_K", "data", nan_at(208), "not finite"),
        ("Q6_K", "tensor_type", lambda _: "Q5_K", "type Q5_K, but rocke reads"),
    ],
)
def test_a_malformed_tensor_is_named(random, kind, tensor, change, message):
    loader, tensors, _ = checkpoint(random, (256, 16), kind)
    named = "up_proj" if loader is from_gguf else rf"up_proj\.{tensor}"
    with pytest.raises((TypeError, ValueError), match=f"^{named} .*{message}"):
        loader(**tensors | {tensor: change(tensors[tensor])}, name="up_proj")


def test_a_group_size_is_checked_and_never_guessed(random):
    tensors, weight = awq(random, (288, 8), size=96)
    with pytest.raises(ValueError, match="scales has 3 groups for the 288 rows.*give group_size"):
        from_awq(**tensors)
    with pytest.raises(ValueError, match="288 rows are not 3 groups of 64"):
        from_awq(**tensors, group_size=64)
    np.testing.assert_array_equal(meaning(from_awq(**tensors, group_size=96), 288), weight)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "dtype"), [(1, BF16), (40, F16)])
def test_products_match_float64(device, random, kind, m, dtype):
    keywords, _ = loaded(random, (512, 24), kind)
    x = activations(random, m, 512, dtype=dtype)
    result = check(x, keywords, device)
    assert gemm_error(result, x, **loaded(random, (512, 24), kind)[0]) > 1


@pytest.mark.parametrize("kind", ["gptq8", "Q8_0", *NESTED])
def test_a_widened_weight_is_rounded_once(device, random, kind):
    keywords, weight = loaded(random, (256, 16), kind)
    atom = " atom=16x8x16" if "cuda" in str(device) else ""
    result = gemm(
        np.eye(256, dtype=BF16), **keywords, config=f"{LOOP}{atom} repack=yes", device=device
    )
    np.testing.assert_array_equal(result, weight.astype(np.float32).astype(BF16))


@pytest.mark.parametrize("kind", ["gptq_reordered", "gptq8", *NESTED])
def test_experts_have_their_own_weights_and_orders(device, random, kind):
    keywords, _ = loaded(random, (4, 256, 16), kind)
    x, sizes = activations(random, 24, 256), np.array([5, -2, 1, 16], np.int32)
    packed = prepack(**keywords, device=device)
    result = grouped_gemm(x, group_sizes=sizes, **packed, activation="swiglu", device=device)
    assert gemm_error(result, x, group_sizes=sizes, **keywords, activation="swiglu") <= 1
    check(x[:3], keywords, device)


@pytest.mark.parametrize("kind", NESTED)
def test_nested_weights_may_have_any_strides_and_leave_float16(device, random, kind):
    keywords = from_gguf(**gguf_tensor(random, (256, 8), kind, scale=2.0**18)[0])
    x = activations(random, 2, 256, dtype=F16)
    assert abs(meaning(keywords, 256)).max() > 65504
    for b in (keywords["b"], np.ascontiguousarray(keywords["b"])):
        check(x, keywords | {"b": b}, device)


@pytest.mark.parametrize(
    ("k", "dtype", "index"), [(64, F16, np.int32), (37, np.float32, np.int64), (48, np.int8, "i4")]
)
def test_a_column_that_a_lacks_is_zero(device, random, k, dtype, index):
    x, b = (random.integers(-4, 5, shape).astype(dtype) for shape in ((2, 3, k), (k, 8)))
    columns = random.integers(0, k, k).astype(index)
    limits = np.iinfo(index)
    columns[[1, 5, 9, 20]] = -1, k, limits.min + 2, limits.max
    inside = (columns >= 0) & (columns < k)
    expected = x[..., columns[inside]].astype(np.float64) @ b[inside]
    np.testing.assert_array_equal(gemm(x, b, a_columns=columns, device=device), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.ones((2, 512), F16)}, "144 bytes for each 256 of K"),
        ({"a": np.ones((2, 256), np.int8)}, "float16 or bfloat16 beside"),
        ({"b": np.ones((144, 8), np.int8)}, "must hold uint8"),
        ({"scale_b": np.ones((1, 8), F16)}, "holds its own scales"),
        ({"a_columns": np.arange(255)}, r"a_columns has shape \(255,\)"),
        ({"a_columns": np.ones((2, 256), np.int32)}, "a_columns has shape"),
        ({"a_columns": np.ones(256, F16)}, "a_columns must"),
        ({"a_columns": np.arange(256), "scale_a": np.ones((2, 2), F16)}, "not vary along K"),
    ],
)
def test_keywords_that_do_not_fit_are_named(random, change, message):
    keywords = {"a": np.ones((2, 256), F16)} | loaded(random, (256, 8), "Q4_K")[0] | change
    with pytest.raises((TypeError, ValueError), match=message):
        explain(gemm, **keywords, arch="gfx942")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_0_may_have_borrowed_from_the_next(bits):
    tensors, _ = gptq(np.random.default_rng(0), (128, 16), bits, version=2)
    tensors["qzeros"][:, 0] &= -(2**bits)
    exact = from_gptq(**tensors, version=2)["zero_b"]
    tensors["qzeros"] -= 0x11111111 if bits == 4 else 0x01010101
    np.testing.assert_array_equal(from_gptq(**tensors, borrows=True)["zero_b"], exact)
    assert (from_gptq(**tensors)["zero_b"] != exact).any()
    with pytest.raises(ValueError, match="Leave out borrows"):
        from_gptq(**tensors, version=2, borrows=True)
