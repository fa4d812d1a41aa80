"""dryfit measure: the command, and the two recordings."""

import json

import pytest
import torch
from trainer.tiny import CONFIGS

from dryfit.cli.main import main
from dryfit.measure.cpu import CpuRecording
from dryfit.reports.api import load
from dryfit.trace import write_snapshot


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    (tmp_path / "job.yaml").write_text("model: {config_path: config.json}\ntraining: {seq_len: 16}\n")
    return str(tmp_path / "job.yaml")


def _as_torchrun_worker(words):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        rank = str(torch.distributed.get_rank())
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}.items():
            patch.setenv(name, value)
        main(words)
    return ended.value.code


def test_all_ranks_are_saved_as_one_run(workers, job_file, tmp_path):
    words = ["measure", job_file, "--device", "cpu", "--ranks", "all", "--steps", "2", "--out", str(tmp_path / "run")]
    assert workers.run(2, _as_torchrun_worker, words) == [0, 0]
    run = load(tmp_path / "run")
    assert (run.source, [rank.rank for rank in run.ranks]) == ("measured", [0, 1])
    layer = 2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32 + 2 * 32
    assert run.ranks[0].parameter_bytes == 4 * (2 * 51 * 32 + layer + 16)
    assert run.ranks[0].optimizer_bytes == pytest.approx(2 * run.ranks[0].parameter_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "cpu", "--world-size", "8"], "torchrun --nproc_per_node=8"),
        (["--dry_run.target_device=npu"], "cuda or cpu"),
        pytest.param([], "no CUDA device", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")),
    ],
)
def test_what_cannot_be_measured_is_bad_input(job_file, capsys, tmp_path, words, message):
    with pytest.raises(SystemExit) as ended:
        main(["measure", job_file, "--out", str(tmp_path / "run"), *words])
    assert ended.value.code == 2
    assert message in capsys.readouterr().err


def _record_known_tensors():
    recording = CpuRecording(stack_depth=8)
    with recording.running():
        small = torch.ones(1000)
        large = small[:, None] * small
        del large
        other = torch.ones(2000)
        recording.last_step_done()
        del small, other
    return recording.snapshot({"source": "measured"}, {"assumptions": []})


def test_the_cpu_recording_has_the_peak_and_the_line_of_an_operator_sign(workers, tmp_path):
    write_snapshot(tmp_path / "memory.pickle", workers.run(1, _record_known_tensors)[0])
    rank = load(tmp_path / "memory.pickle").ranks[0]
    assert rank.peak_allocated_bytes == 4 * (1000 + 1000 * 1000)
    assert rank.largest[0].where == f"test_measure.py:{_record_known_tensors.__code__.co_firstlineno + 4}"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(job_file, tmp_path):
    import subprocess
    import sys

    subprocess.run([sys.executable, "-m", "dryfit", "measure", job_file, "--out", tmp_path / "run"], check=True)
    rank = load(tmp_path / "run").ranks[0]
    assert rank.peak_allocated_bytes > rank.parameter_bytes + rank.optimizer_bytes > 0
