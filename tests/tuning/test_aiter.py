"""Tables with the names and columns of AMD's AITER. The rows are made up."""

import os
from pathlib import Path

import pytest

from rocke.tuning import problem, read_problems

SIZES = "M,N,K\n16, 256, 512\n"
BATCHED = "B,M,N,K\n3, 16, 256, 512\n"
FP8 = {"dtype": "fp8e4m3", "out_dtype": "bf16"}
INT8 = {"dtype": "i8", "scales": "row", "out_dtype": "bf16"}


def quantized(dtype):
    return f"M,N,K,q_dtype_w\n16,256,512,torch.{dtype}\t\n"


def plain(cells):
    return f"M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n16,256,512,{cells}\n"


@pytest.fixture
def read(tmp_path):
    def read(name, text, op="gemm", **flags):
        (path := tmp_path / f"{name}.csv").write_text(text)
        return read_problems(path, op, **flags)

    return read


@pytest.mark.parametrize(
    ("name", "text", "flags", "meaning"),
    [
        ("llama_untuned_gemm", SIZES, {}, {}),
        ("a8w8_notes", SIZES, {}, {}),
        ("a4w4_blockscale_untuned_gemm", SIZES, {}, {"dtype": "mxfp4", "out_dtype": "bf16"}),
        ("x_a8w8_blockscale_untuned_gemm", SIZES, {}, FP8 | {"scales": "block"}),
        (
            "a8w8_blockscale_untuned_gemm",
            SIZES,
            {"arch": "MI300X"},
            FP8 | {"dtype": "fp8e4m3fnuz", "scales": "block"},
        ),
        (
            "a8w8_blockscale_bpreshuffle_untuned_gemm_x2.5",
            quantized("float8_e4m3fn"),
            {"arch": "gfx942"},
            FP8 | {"scales": "block"},
        ),
        ("a8w8_untuned_gemm", quantized("int8"), {}, INT8),
        ("renamed", quantized("float8_e4m3fn"), {}, FP8 | {"scales": "row"}),
        ("a8w8_untuned_batched_gemm", BATCHED, {}, INT8 | {"batch": 3}),
        ("bf16_untuned_batched_gemm", BATCHED, {}, {"dtype": "bf16", "batch": 3}),
        (
            "bf16_untuned_gemm",
            plain("True,torch.bfloat16,torch.float32,FALSE,False"),
            {},
            {"dtype": "bf16", "out_dtype": "f32", "bias": True},
        ),
        (
            "bf16_untuned_gemm",
            plain("False,torch.float8_e4m3fn,torch.bfloat16,True,False"),
            {},
            FP8 | {"scales": "row"},
        ),
        ("renamed", plain("False,torch.float16,,True,False"), {}, {"scales": "tensor"}),
        # What the user asks for outranks what the name implies.
        ("a8w8_blockscale_untuned_gemm", SIZES, {"dtype": "bf16"}, {"dtype": "bf16"}),
        ("a8w8_blockscale_untuned_gemm", SIZES, {"dtype": "mxfp8"}, {"dtype": "mxfp8"}),
        ("a8w8_blockscale_untuned_gemm", SIZES, {"scales": "row"}, FP8 | {"scales": "row"}),
    ],
)
def test_a_gemm_table_gives_the_problem_that_aiter_tunes(read, name, text, flags, meaning):
    (found,) = read(name, text, **flags)
    assert found == problem("gemm", m=16, n=256, k=512, **meaning)
    assert found.plan("gfx942").specs


def test_shuffled_weights_are_refused(read):
    with pytest.raises(ValueError, match="line 2: bpreshuffle is true"):
        read("t", plain("False,torch.bfloat16,torch.bfloat16,False,True"))


@pytest.mark.parametrize("op", ["gemm", "fused_moe"])
@pytest.mark.parametrize(
    "text",
    [
        "token,model_dim,inter_dim,expert,topk,dtype,q_dtype_w\n1,8,8,4,2,torch.half,torch.half\n",
        "dtype,K,V,BT,H,Hg\ntorch.bfloat16,128,128,64,32,16\n",
        "gfx,cu_num,H,Hg,V\n",
    ],
)
def test_a_table_of_another_kind_is_told_what_it_is_not(read, op, text):
    with pytest.raises(ValueError, match=f"is not a table of {op} problems: it has the columns"):
        read("x_untuned", text, op)


def test_every_untuned_table_of_a_checkout_is_read_or_named():
    if not (folder := os.environ.get("ROCKE_TEST_AITER")):
        pytest.skip("needs ROCKE_TEST_AITER, a checkout of ROCm/aiter")
    tables = list(Path(folder).rglob("*untuned*.csv"))
    assert tables
    for path in tables:
        rows = [line.split(",") for line in path.read_text().splitlines()[1:] if line.strip()]
        if "gemm" not in path.name or not rows:
            with pytest.raises(ValueError, match="is not a table of gemm|rows under its header"):
                read_problems(path, "gemm")
            continue
        found = read_problems(path, "gemm")
        batch = [] if "batched" in path.name else ["1"]
        sizes = {tuple(map(int, (batch + row)[:4])) for row in rows}
        assert {(each.batch, each.m, each.n, each.k) for each in found} == sizes
        assert found[0].plan("gfx950").specs
