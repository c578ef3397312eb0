import pytest

from helpers.serving import build_folder, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The build, installed and then moved."""
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", build_folder(), "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")
