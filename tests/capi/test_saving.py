"""Every command and function that saves a file replaces it whole, or leaves it as it was."""

import os
import shutil
import stat
import subprocess
import sys
from functools import partial

import pytest

from helpers.serving import KEPT, run
from rocke.recipes import Bundle, load

PROGRAM = KEPT / "program.cbor"
PRELUDE = f"import sys; from rocke.recipes import *; recipe = load({str(PROGRAM)!r}); "


@pytest.fixture(params=["rocke-bundle", "rocke-replay", "rocke", "save", "create"])
def writer(request, prefix):
    """The words of a command that writes over 1 KiB to the path that follows them."""
    python = [sys.executable, "-B"]
    return {
        "rocke-bundle": [prefix / "bin/rocke-bundle", "create", "--recipe", PROGRAM, "-o"],
        "rocke-replay": [prefix / "bin/rocke-replay", "--recipe", PROGRAM, "-o"],
        "rocke": [
            *python,
            "-m",
            "rocke",
            *["compile", "softmax", "--arch", "gfx942", "--emit", "ir", "-o"],
        ],
        "save": [*python, "-c", PRELUDE + "recipe.save(sys.argv[1])"],
        "create": [*python, "-c", PRELUDE + "Bundle.create(sys.argv[1], {'k': recipe})"],
    }[request.param]


def after(command, *words, **more):
    return run("sh", "-c", f'{command}; exec "$@"', "sh", *words, **more)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(writer, tmp_path):
    (tmp_path / "old").write_text("kept")
    for name in ("old", "new"):
        said = after("ulimit -f 1", *writer, name, cwd=tmp_path, status=1).stderr
        assert "File too large" in said and name in said.splitlines()[-1]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "kept"}


def test_links_and_permissions_stay_and_a_reader_keeps_the_old_file(writer, tmp_path):
    link, file = tmp_path / "links/link", tmp_path / "file"
    link.parent.mkdir()
    link.symlink_to("../file")
    after("umask 027", *writer, link)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    wanted = file.read_bytes()
    file.write_text("old")
    file.chmod(0o604)
    with file.open() as reader:
        run(*writer, link)
        assert reader.read() == "old"
    assert link.is_symlink() and file.read_bytes() == wanted
    assert stat.S_IMODE(file.stat().st_mode) == 0o604


def test_a_device_or_standard_output_is_written_in_place(writer, tmp_path):
    run(*writer, os.devnull)
    assert stat.S_ISCHR(os.stat(os.devnull).st_mode)
    piped = run(*writer, "/dev/stdout").stdout
    with (tmp_path / "redirected").open("w+b") as file:
        subprocess.run([*writer, "/dev/stdout"], stdout=file, check=True)
        assert file.read() == piped != b""


def test_the_files_permission_decides_and_not_its_folders(writer, tmp_path):
    if os.geteuid() == 0:
        writer = ["setpriv", "--bounding-set=-dac_override", *writer]
        if not shutil.which("setpriv") or subprocess.run([*writer[:2], "true"]).returncode:
            pytest.skip("root may write to anything, and cannot give that up here")
    file = tmp_path / "file"
    file.write_text("old")
    file.chmod(0o444)
    assert "Permission denied" in run(*writer, file, status=1).stderr
    assert file.read_text() == "old"
    file.chmod(0o644)
    tmp_path.chmod(0o555)
    run(*writer, file)
    tmp_path.chmod(0o755)
    assert file.stat().st_size > 1024


def test_an_open_bundle_outlives_its_being_made_again(tmp_path):
    create = partial(Bundle.create, tmp_path / "b", arches=["gfx942"])
    first = create({"k": load(PROGRAM)})
    code = first.code("k", "gfx942")
    second = create({"k": load(PROGRAM).bind(DEGREE=7)})
    assert first.code("k", "gfx942") == code != second.code("k", "gfx942")


def test_pythons_error_has_its_kind_and_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/k'"):
        load(PROGRAM).save(tmp_path / "absent/k")
