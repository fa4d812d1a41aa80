import pytest

from trainer.workers import Workers


@pytest.fixture(scope="session")
def workers():
    processes = Workers()
    yield processes
    processes.close()
