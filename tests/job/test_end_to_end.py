"""Through the real simulator. Each test pays for importing torch, so each covers a whole path."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dryfit
from dryfit.errors import InputError

MIB = 2**20


def test_a_job_is_run_saved_and_replaced_without_touching_other_files(cli):
    out = Path("runs/a")
    (out / "rank_5").mkdir(parents=True)
    (out / "rank_5/memory.pickle").write_text("an earlier run")
    (out / "notes.txt").write_text("mine")
    Path("job.yaml").write_text("model: tiny.json\ntraining: {seq_len: 64}\naccelerator: {pp_size: 2}")
    status, output, errors = cli("run", "job.yaml", "--out", out, "--json")
    assert status == 0, errors
    ranks = json.loads(output)["ranks"]
    layer = 2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 1024 + 2 * 256
    assert sum(rank["parameter_bytes"] for rank in ranks) == 4 * (2 * 8192 * 256 + 2 * layer + 256)
    files = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
    assert files == ["notes.txt", "rank_0/memory.pickle", "rank_1/memory.pickle"]


def test_a_function_is_simulated_and_nothing_is_saved():
    def step():
        import torch

        return torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")

    run = dryfit.simulate(step, gpu={"memory": "256MiB"}, dry_run__overhead=0)
    assert (run.fits, run.headroom_bytes, run.path) == (False, -44 * MIB, None)
    assert not Path("outputs").exists()


def test_a_refusal_from_a_rank_gets_its_line():
    Path("job.yaml").write_text("model: tiny.json\noptimizer:\n  _target_: nowhere.Optimizer")
    with pytest.raises(InputError, match=r"^job.yaml:3: optimizer._target_: "):
        dryfit.simulate("job.yaml", training={"seq_len": 8})


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "terminate"])
def test_an_interrupted_run_leaves_the_earlier_one_and_no_scratch(folder, monkeypatch, stop):
    earlier = folder / "outputs/dry_run/rank_0/memory.pickle"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("an earlier run")
    (folder / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / "scratch"))
    Path("slow.py").write_text("import time\nprint('started', flush=True)\ntime.sleep(600)")
    with subprocess.Popen(
        [sys.executable, "-m", "dryfit", "slow.py"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("started" in line for line in process.stderr)
        process.send_signal(stop)
        # The pipe ends only when every process that holds it has.
        errors = process.stderr.read()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert earlier.read_text() == "an earlier run"
    assert list((folder / "scratch").glob("dryfit*")) == []
