import pytest
from trainer.workers import Workers

from dryfit.launch import Launcher


@pytest.fixture(scope="session")
def workers():
    processes = Workers()
    yield processes
    processes.close()


@pytest.fixture(scope="session")
def launcher():
    with Launcher() as started:
        yield started
