import pytest

from jaxrl.data import load


@pytest.fixture
def read(tmp_path):
    """Loads text or bytes as a file."""

    def read(contents, **options):
        (tmp_path / "log").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return load(tmp_path / "log", **options)

    return read


@pytest.fixture
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path
