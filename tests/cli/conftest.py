from types import SimpleNamespace

import pytest

from rocke import cli


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs rocke in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROCKE_TRACEBACK", raising=False)

    def run(*words):
        try:
            status = cli.main(words)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
