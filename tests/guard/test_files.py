import errno
import io
import multiprocessing
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from os import remove as removed_by_name
from pathlib import Path

import numpy as np
import pytest

from dryfit.guard import hold_side_effects, overlay


def contents(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            content = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            found[str(path.relative_to(folder))] = content
    return found


def fill(folder):
    for name in ("a/a", "a/b/c", "b", "c/c/a"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"real {name}")
    (folder / "d").symlink_to("a")
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "home"))
    before = contents(tmp_path / "home")
    yield tmp_path / "home"
    assert contents(tmp_path / "home") == before


@pytest.fixture
def guard(tmp_path, home):
    return hold_side_effects(tmp_path / "scratch")


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


ACTIONS = [
    lambda a, b: write(a, "w", b),
    lambda a, b: write(a, "a", b),
    lambda a, b: write(a, "x", b),
    lambda a, b: write(a, "r+", "!"),
    lambda a, b: Path(a).read_text(),
    lambda a, b: Path(a).touch(),
    lambda a, b: os.truncate(a, 3),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.makedirs(a, exist_ok=True),
    lambda a, b: os.rmdir(a),
    lambda a, b: os.remove(a),
    lambda a, b: os.rename(a, b),
    lambda a, b: os.rename(a[0], b[0]),
    lambda a, b: Path(a).replace(b),
    lambda a, b: os.symlink(b[0], a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: shutil.copyfile(a, b),
    lambda a, b: sorted(os.listdir(a)),
    lambda a, b: sorted(map(str, Path(a).glob("*/*"))),
    lambda a, b: os.path.relpath(os.path.realpath(a)),
]


def play(seed):
    dice, outcomes = random.Random(seed), []
    for _ in range(60):
        paths = ["/".join(dice.choices("abcd", k=dice.choice((1, 1, 2, 2, 3)))) for _ in range(2)]
        try:
            outcomes.append(dice.choice(ACTIONS)(*paths))
        except OSError:
            outcomes.append("failed")
    return outcomes, contents(Path.cwd())


@pytest.mark.parametrize("seed", range(40))
def test_the_script_sees_what_a_real_file_system_would_show(seed, tmp_path, home, guard):
    os.chdir(fill(tmp_path / "truth"))
    truth = play(seed)
    os.chdir(home)
    with guard:
        assert play(seed) == truth


def test_rotation_is_listed(home, guard):
    with guard as held:
        for _ in range(2):
            Path("b.tmp").write_text("new")
            os.replace("b.tmp", "b")
        shutil.rmtree("c")
        assert sorted(os.listdir()) == ["a", "b", "d"]
    assert {"what": "overwrite", "path": str(home / "b"), "count": 1} in held.entries()
    assert {"what": "write", "path": str(home / "b.tmp"), "count": 2} in held.entries()
    assert {"what": "delete", "path": str(home / "c"), "count": 1} in held.entries()


def test_other_ways_to_a_file(guard):
    with guard:
        removed_by_name("a/a")
        with io.FileIO("b", "w") as file:
            file.write(b"raw")
        assert Path("b").read_bytes() == b"raw"
        np.arange(4).tofile("b")
        np.memmap("b", dtype=int)[0] = 7
        np.save("a/saved.npy", np.fromfile("b", dtype=int))
        assert np.load("a/saved.npy").tolist() == [7, 1, 2, 3]
        sqlite3.connect("runs.db").execute("create table runs (name)")
        assert sqlite3.connect("runs.db").execute("select * from runs").fetchall() == []
        shutil.copytree("c", "copy")
        shutil.move("copy", "a")
        os.chdir("a/copy")
        assert Path("c/a").read_text() == "real c/c/a"
        assert Path("../b/c").resolve().read_text() == "real a/b/c"
        assert pickle.loads(pickle.dumps(os.remove)) is os.remove


def test_errors_name_the_scripts_path(guard):
    with guard:
        os.remove("b")
        with pytest.raises(FileNotFoundError) as caught:
            Path("b").read_text()
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, "b")


def test_a_forked_worker_is_guarded_and_seen(guard):
    with guard as held:
        worker = multiprocessing.get_context("fork").Process(target=write, args=("b", "w", "from the worker"))
        worker.start()
        worker.join()
        assert Path("b").read_text() == "from the worker"
    assert [entry["what"] for entry in held.entries()] == ["overwrite"]


def test_a_thread_that_outlives_the_run_stays_guarded(tmp_path, home):
    script = """
import pathlib, sys, threading
from dryfit.guard import hold_side_effects
ended = threading.Event()
with hold_side_effects(pathlib.Path(sys.argv[1], "scratch")):
    threading.Thread(target=lambda: ended.wait() and pathlib.Path("b").write_text("late checkpoint")).start()
ended.set()
pathlib.Path(sys.argv[1], "result").write_text("saved")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / "result").read_text() == "saved"


def test_huge_files_are_never_copied(tmp_path, guard, monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_COPY", 1 << 20)
    monkeypatch.setattr(overlay, "PARTIAL_COPY", 1 << 16)
    huge = tmp_path / "huge"
    huge.write_bytes(b"x" * (8 << 20))
    with guard as held:
        shutil.copy2(huge, "best")
        os.rename("best", "older")
        write(huge, "a", "end")
        assert (os.path.getsize("older"), os.path.getsize(huge)) == (8 << 20, (8 << 20) + 3)
    assert sum(path.stat().st_blocks * 512 for path in (tmp_path / "scratch").rglob("*")) < 1 << 20
    assert any("reads as zeros" in entry["what"] for entry in held.entries())


def test_caches_pass_but_not_what_lies_beside_them(tmp_path, guard, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "disk"))
    with guard:
        (tmp_path / "disk/hub").mkdir(parents=True)
        (tmp_path / "disk/hub/config.json").write_text("{}")
        (tmp_path / "disk/checkpoint.pt").write_text("")
        write(os.devnull, "w", "text")
    assert contents(tmp_path / "disk") == {"hub": None, "hub/config.json": b"{}"}


def test_subprocesses_are_listed_and_find_temporary_files(guard):
    with guard as held, tempfile.TemporaryDirectory() as folder:
        Path(folder, "note").write_text("seen")
        assert subprocess.check_output(["cat", "note"], cwd=folder) == b"seen"
    assert held.entries() == [{"what": "subprocess (ran for real, not guarded)", "path": "cat note", "count": 1}]


def test_a_long_list_is_summed_up(guard):
    with guard as held:
        for number in range(300):
            Path(f"sample_{number}").touch()
    assert len(held.entries()) < 210
    assert sum(entry["count"] for entry in held.entries()) == 300
