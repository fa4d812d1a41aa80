import json
from typing import NamedTuple

import pytest

from dryfit.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """The output without its line breaks and padding."""
        return " ".join(self.out.split())


@pytest.fixture
def dryfit(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def call(*words):
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in words])
        return Outcome(exit.value.code, *capsys.readouterr())

    return call
