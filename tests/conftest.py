import pytest

from support import runtimes


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not runtimes.has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _outside_any_project(monkeypatch):
    for name in ("DVC_ROOT", "PLANFORGE_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
