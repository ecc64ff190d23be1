import os

import pytest

from mobility.storage import retries


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(retries, "_INITIAL_BACKOFF_S", 0)


@pytest.fixture(autouse=True)
def set_default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)
