import os

import pytest


@pytest.fixture
def comgr(monkeypatch):
    if not (library := os.environ.get("ROCKE_TEST_COMGR")):
        pytest.skip("needs ROCKE_TEST_COMGR")
    monkeypatch.setenv("ROCKE_COMGR_LIBRARY", library)
