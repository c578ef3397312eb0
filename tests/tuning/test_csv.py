"""Tables of problems, as spreadsheets save them."""

import re

import numpy as np
import pytest

from rocke.tuning import problem, read_problems

EXPECTED = [problem("gemm", m=4096, n=16, bias=True), problem("gemm", m=1000, dtype="bf16")]
PLAIN = "m,n,bias,dtype\n4096,16,true,\n1000,,,bf16\n"
SAVED = {
    "plain": PLAIN.encode(),
    "BOM and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR alone": PLAIN.replace("\n", "\r").encode(),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "stated separator": ("sep=|\n" + PLAIN.replace(",", "|")).encode(),
    "grouped digits": b'M , N,Bias,DType\n"4,096",16.0,TRUE,\n1.00E+03,,FALSE,BFloat16',
    "European": "m;n;bias;dtype;note\n4.096;16,00;1;;größe\n1\xa0000;;;bf16;\n".encode("cp1252"),
    "empty rows and columns": b",,,,,\nm,n,bias,dtype,,\n4096,16,yes,,,\n,,,,,\n\n1000,,,bf16\n",
    "a data frame's index": b",m,n,bias,dtype\n0,4096,16,True,\n1,1000,,False,bf16\n",
    "titles and totals": b"Shapes, by layer\n\n;sizes\nlayer;m;n;bias;dtype;count\nDense;;;;;\n"
    b"up;4096;16;1;;2\ndown;1000;;;bf16;3\n;;;;;5\nTotal:;5096;16;;;5\n",
    "remarks and repeats": b"# from a trace\nlayer,m,n,bias,dtype\n"
    b'"a, b\nc",4096,16,1,\n#3,1000,,,bf16\nagain,4096,16,1,\n',
    "a total under a size": (PLAIN + "Total,,,\nSum of all,5096,16,\nGRAND TOTAL:,1\n").encode(),
    "a total under a type": b"dtype,m,n,bias\n,4096,16,1\nbf16,1000,,\nTotal,5096,16,\n",
    "subtotals": b"model,m,n,bias,dtype\nA,4096,16,1,\nA Total,1,2,,\nB,1000,,,bf16\n",
    "a title with a number": ("Llama shapes,2026\n2026\n" + PLAIN).encode(),
    "a title that names flags": ("Shapes: m, n, bias\n" + PLAIN).encode(),
    "a title with other separators": ("a; b; c; d; e\t2026\n" + PLAIN).encode(),
    "sections, a footer": b"m,n,bias,dtype\nPrefill\n4096,16,1,\nDecode,,,\n1000,,,bf16\nBy me\n",
    "a row commented out": (PLAIN + "# 5,5,,\n#6,6,,\n").encode(),
    "a code fence": f"```csv\n{PLAIN}```\n".encode(),
    "two files joined": (PLAIN.encode("utf-8-sig") * 2),
    "NumPy's savetxt": b"# m,n,bias,dtype\n4.096e+03,1.6e+01,1.0,\n1.0e+03,,0.0,bf16\n",
    "a data frame saved twice": b",Unnamed: 0,m,n,bias,dtype\n0,0,4096,16,1,\n1,1,1000,,,bf16\n",
    "types as programs print them": PLAIN.replace("bf16", "torch.bfloat16").encode(),
    "no cell for a last remark": PLAIN.replace("dtype", "dtype,note").encode(),
    "spaces before quotes": b'm, n, bias, dtype\n "4,096", 16, true,\n1000, , , "bf16"\n',
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_each_way_of_saving_reads_the_same(tmp_path, data):
    (path := tmp_path / "t.csv").write_bytes(data)
    assert read_problems(path, "gemm") == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "größe", "à côté", "µs", "€", "ÄÖÜ"])
def test_a_short_table_keeps_its_accents(tmp_path, encoding, word):
    (path := tmp_path / "t.csv").write_text(f"m;note\n1\xa0000;{word}\n4’096;\n", encoding)
    assert [each.m for each in read_problems(path, "gemm")] == [1000, 4096]
    path.write_text(f"m\n{word}", encoding)
    with pytest.raises(ValueError, match=f"m is '{word}', not a number"):
        read_problems(path, "gemm")


@pytest.mark.parametrize(
    "text", ["m,n,k\n32,64,16\nTotal,,\n", "Llama shapes,2026\nm,n,k\n32,64,16\n"]
)
def test_a_total_and_a_title_are_no_problems(tmp_path, text):
    (path := tmp_path / "t.csv").write_text(text)
    assert read_problems(path, "gemm") == [problem("gemm", m=32, n=64, k=16)]


def test_none_in_a_cell_outranks_a_flag(tmp_path):
    (path := tmp_path / "t.csv").write_text("activation,bias,splitK\nNone,no,none\n")
    flags = {"activation": "relu", "bias": True, "split_k": 2}
    assert read_problems(path, "gemm", **flags) == [problem("gemm")]


def test_rows_may_name_other_ops_and_defaults_fill_empty_cells(tmp_path):
    (path := tmp_path / "t.csv").write_text("op,m,Head Dim\n,8,\nAttention,,64\n")
    assert read_problems(path, "gemm", m=1, k=32) == [
        problem("gemm", m=8, k=32),
        problem("attention", head_dim=64),
    ]


def test_a_problem_takes_the_values_that_a_data_frame_holds():
    row = {"m": np.float64(4096), "n": np.int64(16), "bias": np.True_, "residual": 0}
    assert problem("gemm", **row, dtype=np.float16) == EXPECTED[0]
    with pytest.raises(ValueError, match="bias is true or false, not 'no'"):
        problem("gemm", bias="no")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no problems"),
        (b"m,n\n", "has no problems"),
        (b"16,16\n32,32\n", "line 1: the first row must name the columns"),
        (b"m,M\n1,2\n", "two columns 'm'"),
        (b"m,dtyp\n1,bf16\n", "line 2: gemm has no dtyp"),
        (b"m\n1\n1.5\n", "line 3: m is '1.5', not a whole number"),
        (b"m\n1e999999999\n", "not a whole number in range"),
        (b"m\n-4\n", "'-4' is not a whole number"),
        (b"m,n\n1,#REF!\n", "n is '#REF!', not a number"),
        (b"m,n\n#REF!,1\n", "m is '#REF!', not a number"),
        (b"m,n\n4,096,16\n", "more cells than the header"),
        (b"m,n,k\n32,4096\n", "line 2: it is cut short: there is no cell for k"),
        (b"m,n,k\n1,2,3\n32", "line 3: it is cut short: there is no cell for n, k"),
        (b"m,n,k,dtype\n1,2,3\n", "there is no cell for dtype"),
        (b"m,n,k\n4,096,16,\n", "line 2: 4,096 is two cells"),
        (b"m,n,k\n4O96,,\n", "m is '4O96', not a number"),
        (b"m,n,k\n1,2,3\nk,n,m\n1,2,3\n", "line 3: m is 'k', not a number"),
        (b"dtype,m\nbf17,\n", "not 'bf17'"),
        (b"1,2\nm,n\n3,4\n", "line 1: the first row must name the columns"),
        (b"dtype,bf16\nm,n\n1,2\n", "line 1: dtype is above the header"),
        (b"out_dtype,OutDtype\nf16,f32\n", "two columns 'out_dtype'"),
        (b"heads,seqlen\n1,2\n", "not a table of gemm problems: it has the columns heads, seqlen."),
        (b"city,people\nOslo,7\n", "is not a table of gemm problems"),
        (b"\x7fELF\0\0\1", "is not text"),
        (b"m\tn\n4.000\t1\n", "either of two numbers"),
        (b"m,bias\n1,maybe\n", "not true or false"),
        (b'm,n\n"1,2\n', "unexpected end of data"),
        (b"PK\x03\x04", "is a workbook"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, data, message):
    (path := tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_problems(path, "gemm")
