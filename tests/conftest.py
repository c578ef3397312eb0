"""The `device` fixture: a test that takes it runs once for each device named by --device."""

import os
import tempfile

from helpers.devices import EMULATED, chosen_devices


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        metavar="NAME[,NAME...]",
        help=f"devices to run kernels on, such as hip:0 (default: {','.join(EMULATED)})",
    )


def pytest_configure(config):
    """A run has a kernel cache of its own, which its workers share, and no tuning store.

    Every emulator is strict, in this process and in those that it starts.
    """
    os.environ["ROCKE_STRICT"] = "1"
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="rocke-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["ROCKE_CACHE_DIR"] = folder.name
        os.environ["ROCKE_TUNING"] = "none"


def pytest_generate_tests(metafunc):
    own = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    chooses_its_own = any(
        "device" in (names.replace(",", " ").split() if isinstance(names, str) else names)
        for names in own
    )
    if "device" in metafunc.fixturenames and not chooses_its_own:
        metafunc.parametrize("device", chosen_devices(metafunc.config))
