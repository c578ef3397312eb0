"""rocke bench."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import rocke
from rocke.benchmark import _peers, bench, plot
from rocke.cli import main
from rocke.tuning import problem


def test_the_rates_follow_from_the_time(device):
    report = bench(problem("gemm", m=64, n=64, k=128), device=device, rounds=5)
    ours = report.times["rocke"]
    assert 0 < ours.low <= ours.seconds <= ours.high
    assert ours.tflops * 1e12 * ours.seconds == pytest.approx(2 * 64 * 64 * 128)
    assert ours.terabytes_per_second * 1e12 * ours.seconds == pytest.approx(2 * 64 * (256 + 64))
    assert report.evidence.startswith("modelled" if rocke.device(device).emulated else "measured")


@pytest.mark.parametrize("op", ["gemm", "attention", "conv2d", "rms_norm", "layer_norm", "softmax"])
def test_each_peer_does_the_same_work(op):
    torch = pytest.importorskip("torch")

    each = problem(op, **{"seqlen": 32} if op == "attention" else {})
    each = replace(each, m=8, n=64) if hasattr(each, "m") else each
    arrays = each.arrays(np.random.default_rng(0))
    each.run(arrays, rocke.device("emu:gfx942"))
    tensors = {name: torch.from_numpy(array.astype("float32")) for name, array in arrays.items()}
    notes = []
    wrong = {"wrong": lambda tensors, options: lambda: tensors["out"] * 1.1}
    assert len(_peers.agreeing(op, tensors, each.options(), wrong, notes)) >= 1
    assert notes[-1] == "wrong is left out, since its result differs by 10%"
    assert not any("differs" in note for note in notes[:-1])


def test_the_command_writes_json_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (table := tmp_path / "t.csv").write_text("m\n4\n0\n")
    words = ["bench", "softmax", "-n", "256", "--device", "emu:gfx942", "--csv", str(table)]
    assert main([*words, "--json", "--plot", str(tmp_path / "p.svg")]) == 0
    first, _ = json.loads(capsys.readouterr().out)["problems"]
    assert first["times"]["rocke"]["seconds"] > 0
    assert first["notes"] == ["peers need a GPU"]
    assert "TB/s, modelled for the MI300X" in (tmp_path / "p.svg").read_text()
    assert main(words) == 0
    assert "no time" in capsys.readouterr().out


def test_a_bad_row_is_named_before_any_is_timed(tmp_path, capsys):
    (table := tmp_path / "t.csv").write_text("m,config\n8,\n9,tile=7x7x7\n")
    assert main(["bench", "gemm", "--csv", str(table), "--device", "emu:gfx942"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "cannot time gemm 9x" in err
    with pytest.raises(TypeError, match=r"takes what rocke\.tuning\.problem"):
        bench(lambda: None)


def test_a_name_stays_text_in_a_plot():
    pytest.importorskip("matplotlib")
    report = bench(problem("softmax", m=4, n=256), device="emu:gfx942")
    odd = r"$\nope$ <b> & -->"
    image = plot([replace(report, problem=odd, times=report.times | {odd: report.times["rocke"]})])
    assert ElementTree.fromstring(image).tag.endswith("svg")


def test_only_the_bytes_and_products_that_a_call_needs_count():
    def counts(op, **flags):
        ours = bench(problem(op, **flags), device="emu:gfx942").times["rocke"]
        return np.array([ours.tflops, ours.terabytes_per_second]) * ours.seconds * 1e12

    for op, flags in (("append_kv", {}), ("paged_attention", {"window": 31})):
        short, long = (counts(op, seqlen=length, **flags)[1] for length in (64, 1024))
        assert long == pytest.approx(short)
    few, many = (counts("fused_moe", tokens=1, k=2, experts=experts)[1] for experts in (2, 16))
    assert many == pytest.approx(few)

    ragged = problem("attention", batch=2, heads=1, seqlen=64, head_dim=32, ragged=True)
    starts = {"cu_seqlens_q": np.int32([0, 28, 128]), "cu_seqlens_k": np.int32([0, 8, 128])}
    assert ragged.flops_on(starts) == 4 * 32 * (28 * 8 + 100 * 120)
