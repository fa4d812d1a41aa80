"""The example jobs run, and each memory feature moves memory the way it says."""

import itertools
from pathlib import Path

import pytest
from trainer.single_process import matches_single_process

from dryfit.job import load_job
from dryfit.reports.api import load

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYERS = "model.overrides.num_hidden_layers"
SHORTER = {
    "llama3_8b": {LAYERS: 1},
    "llama3_70b": {LAYERS: 1},
    "qwen3_moe": {LAYERS: 1},
    "deepseek_v3": {LAYERS: 2, "model.overrides.first_k_dense_replace": 1},
    "custom_operator": {"model.num_hidden_layers": 1},
    "deepseek_v4_mini": {"model.layers": 2},
}


@pytest.fixture(scope="module")
def simulate(launcher, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def run(name, settings):
        staging = folder / str(next(numbers))
        staging.mkdir()
        job = load_job(EXAMPLES / f"{name}.yaml", {"dry_run.steps": 2, "dry_run.ranks": [0], **settings})
        launcher.simulate(job, staging, quiet=True)
        return load(staging).ranks[0]

    return run


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.yaml")))
def test_an_example_runs(simulate, name):
    rank = simulate(name, SHORTER[name])
    assert rank.steps == 2
    assert 0 < rank.parameter_bytes < rank.optimizer_bytes < rank.peak_allocated_bytes


def test_the_engram_model_trains_as_in_one_process(workers):
    sizes = {"vocab_size": 101, "width": 32, "layers": 2, "heads": 2, "head_width": 8, "window": 3, "top_blocks": 2}
    sizes |= {"expert_count": 4, "experts_per_token": 2, "expert_width": 16, "engram_rows": 64}
    settings = {"dry_run.virtual_world_size": 4, "dry_run.target_device": "cpu", "dry_run.steps": 1}
    settings |= {"accelerator.ep_size": 2, "training.seq_len": 16, "optimizer.name": "sgd", "optimizer.lr": 1}
    settings |= {"fsdp_config.mix_precision.param_dtype": "float32"}
    job = load_job(EXAMPLES / "deepseek_v4_mini.yaml", settings | {f"model.{k}": v for k, v in sizes.items()})
    for held in workers.run(4, matches_single_process, job):
        assert held["layers.1.engram.table.weight"] == 64 * 64 // 4


PLAIN = {LAYERS: 4, "activation_checkpoint.mode": "none", "model.overrides.vocab_size": 1024}


@pytest.fixture(scope="module")
def plain(simulate):
    return simulate("llama3_8b", PLAIN)


@pytest.mark.parametrize(
    ("setting", "role"),
    [
        ({"fsdp_config.enable_offload": True}, "optimizer"),
        ({"optimizer.swap": True}, "optimizer"),
        ({"activation_swap": "attention"}, "activation"),
        ({"activation_swap": "all"}, "activation"),
    ],
    ids=str,
)
def test_what_leaves_the_device_arrives_on_the_host(simulate, plain, setting, role):
    rank = simulate("llama3_8b", PLAIN | setting)
    saved = plain.at_peak[role] - rank.at_peak.get(role, 0)
    assert 2**29 < saved <= 1.05 * (rank.host_peak_bytes - plain.host_peak_bytes)
    assert rank.peak_allocated_bytes < plain.peak_allocated_bytes - 2**28
