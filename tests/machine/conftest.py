"""Keeps these tests to AMD, and deals the cases of test_op_tests.py out among its targets."""

import zlib
from collections import defaultdict

import pytest

from helpers.devices import skip_unless_served


@pytest.fixture(autouse=True)
def on_amd(request):
    if "device" in request.fixturenames:
        skip_unless_served(request.getfixturevalue("device"), "direct")


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        return
    cases = defaultdict(list)
    for item in items:
        if item.path.name == "test_op_tests.py" and hasattr(item, "callspec"):
            cases[item.nodeid.replace(item.callspec.params["device"], "")].append(item)
    dropped = set()
    for name, on_each in cases.items():
        del on_each[zlib.crc32(name.encode()) % len(on_each)]
        dropped.update(on_each)
    items[:] = [item for item in items if item not in dropped]
