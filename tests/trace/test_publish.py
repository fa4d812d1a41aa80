import os
import signal
from pathlib import Path

import pytest

from dryfit.errors import InputError
from dryfit.trace import publish_run

EARLIER = {
    "notes.txt": "mine",
    "rank_0/memory.pickle": "old",
    "rank_1/memory.pickle": "old",
    "rank_2/memory.pickle": "old",
    "rank_2/notes.txt": "mine",
    "rank_best/memory.pickle": "mine",
}
NEW = {"rank_0/memory.pickle": "new", "rank_5/memory.pickle": "new"}
REPLACED = {**{name: text for name, text in EARLIER.items() if text == "mine"}, **NEW}


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folders(tmp_path):
    return make(tmp_path / "staging", NEW), make(tmp_path / "out", EARLIER)


def test_an_earlier_run_is_replaced_and_other_files_stay(folders):
    publish_run(*folders)
    assert contents(folders[1]) == REPLACED
    assert not (folders[1] / "rank_1").exists()


def test_a_worker_may_publish_its_own_rank_alone(folders):
    publish_run(*folders, replace_other_ranks=False)
    assert contents(folders[1]) == {**EARLIER, **NEW}


@pytest.mark.parametrize("failing", range(5))
def test_a_failure_at_any_rename_leaves_the_earlier_run(folders, monkeypatch, failing):
    replace, calls = Path.replace, iter(range(100))

    def unreliable(source, target):
        if next(calls) == failing:
            raise OSError(28, "No space left on device", str(target))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(InputError, match="No space left"):
        publish_run(*folders)
    assert contents(folders[1]) == EARLIER
    assert not (folders[1] / "rank_5").exists()


def test_ctrl_c_waits_until_the_run_is_whole(folders, monkeypatch):
    replace = Path.replace

    def interrupted(source, target):
        os.kill(os.getpid(), signal.SIGINT)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            publish_run(*folders)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert contents(folders[1]) == REPLACED


def test_a_file_in_the_way_is_named(folders):
    with pytest.raises(InputError, match=r"notes\.txt"):
        publish_run(folders[0], folders[1] / "notes.txt")
    assert contents(folders[1]) == EARLIER
