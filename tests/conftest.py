import pytest

from support import runtimes, shortcuts


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not runtimes.has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _outside_any_project(monkeypatch):
    for name in ("DVC_ROOT", "PLANFORGE_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True, scope="session")
def _shortcuts():
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.install(patch)
        yield
