"""The kernel cache on disk."""

import json
import os
import signal
import subprocess
import sys

import pytest

import rocke
from rocke.cli import main


def text(name="k", block=64):
    return f'kernel "{name}" block={block} () {{\n}}'


def compiled(*args, arch="gfx942", **options):
    return rocke.compile_kernel(rocke.parse_ir(text(*args)), arch=arch, **options)


def hit(artifact):
    return "cache" in artifact.timings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ROCKE_CACHE_MB", raising=False)
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.rglob("*.kernel"))


def test_only_the_same_kernel_for_the_same_target_hits():
    first, again = compiled(), compiled()
    assert (hit(first), hit(again)) == (False, True) and first.hsaco == again.hsaco
    assert not any(map(hit, [compiled("k", 128), compiled(arch="gfx950"), compiled(cache=False)]))


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "another's", "pipe"])
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, damage):
    compiled("other")
    [other] = entries(folder)
    right = compiled().hsaco
    [entry] = set(entries(folder)) - {other}
    held = entry.read_bytes()
    entry.unlink()
    if damage == "pipe":
        os.mkfifo(entry)
    else:
        wrong = {"cut": held[: len(held) // 2], "flipped": held[:-1] + b"\xff", "empty": b""}
        entry.write_bytes(wrong.get(damage, other.read_bytes()))
    again = compiled()
    assert not hit(again) and again.hsaco == right
    assert hit(compiled())


def test_it_stays_within_its_limit_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("ROCKE_CACHE_MB", "1")
    compiled()
    [entry] = entries(folder)
    foreign = entry.with_name("notes.kernel")
    foreign.write_bytes(bytes(1 << 20))
    stale = [entry.with_name(f"{index:064x}.kernel") for index in range(40)]
    for age, path in enumerate(stale):
        path.write_bytes(bytes(4096))
        os.utime(path, (1e9 + age, 1e9 + age))
    os.utime(entry, (1, 1))
    assert hit(compiled())
    for index in range(200):
        if not stale[0].exists():
            break
        compiled(f"k{index}")
    assert entry.exists() and foreign.exists() and stale[-1].exists()
    assert (
        sum(path.stat().st_size for path in entry.parent.iterdir() if path != foreign) <= 2**20 / 16
    )


def test_a_folder_that_cannot_be_written_is_harmless(folder):
    folder.write_text("a file")
    assert compiled().hsaco == compiled().hsaco and not hit(compiled())


def start(before=""):
    script = (
        f"import sys, rocke; kernel = rocke.parse_ir({text()!r}); {before}\n"
        "sys.stdout.buffer.write(rocke.compile_kernel(kernel, arch='gfx942').hsaco)"
    )
    return subprocess.Popen(
        [sys.executable, "-B", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def limit_files(size):
    return (
        f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({size}, {size})); "
        "r.setrlimit(r.RLIMIT_CORE, (0, 0))"
    )


def test_a_full_disk_is_harmless_and_leaves_nothing(folder):
    right = compiled(cache=False).hsaco
    assert start(limit_files(len(right))).communicate(timeout=60)[0] == right
    assert not entries(folder)


def test_eight_processes_build_one_kernel_while_one_dies_and_an_entry_is_cut(folder):
    right = compiled().hsaco
    [entry] = entries(folder)
    os.truncate(entry, len(right) // 2)
    # This one is killed by the operating system while it writes the entry.
    fatal = "import signal as s; s.signal(s.SIGXFSZ, s.SIG_DFL); " + limit_files(len(right))
    victim = start(fatal)
    others = [start("sys.stdin.read()") for _ in range(7)]
    victim.communicate(timeout=60)
    assert victim.returncode == -signal.SIGXFSZ and len(entries(folder)) == 2
    for process in others:
        process.stdin.close()
    for process in others:
        with process:
            assert process.stdout.read() == right
    assert hit(compiled())


def test_its_settings(folder, monkeypatch, tmp_path, capsys):
    compiled()
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["cache"]
    assert (report["folder"], report["kernels"]) == (str(folder), 1)
    monkeypatch.setenv("ROCKE_CACHE_MB", "0")
    assert not hit(compiled())
    monkeypatch.setenv("ROCKE_CACHE_MB", "1G")
    with pytest.raises(ValueError, match="ROCKE_CACHE_MB is .1G., but must be a whole number"):
        compiled()
    for name in ("ROCKE_CACHE_MB", "ROCKE_CACHE_DIR"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled()
    assert len(entries(tmp_path / "rocke")) == 1


def test_an_op_finds_its_kernel_from_an_earlier_process(folder):
    command = [
        sys.executable,
        "-m",
        "rocke",
        "run",
        "gemm",
        "-m32",
        "-n32",
        "-k32",
        "--device",
        "emu:gfx942",
    ]
    files = []
    for _ in range(2):
        subprocess.run(command, check=True, capture_output=True)
        files.append({(path, path.stat().st_ino) for path in entries(folder)})
    assert files[0] and files[0] == files[1]
