"""The quick ones among the peaks that others measured on GPUs; benchmarks/accuracy.py runs them all."""

import json
from pathlib import Path

import pytest
from simulated import dry_run

HOME = Path(__file__).parents[2] / "benchmarks" / "measured"
CASES = [
    case
    for case in json.loads((HOME / "cases.json").read_text())
    if case["script"] in ("micro.py", "ddp_mlp.py")
    or case["id"] in ("rasbt-gpt2-bf16-sdpa", "titan-reshard-default-step1")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['metric']}")
def test_the_peak_is_the_measured_one(case):
    settings = {"gpu": case["gpu"], "alloc_conf": case["alloc_conf"], "ranks": [case["rank"]], "steps": 0}
    rank = dry_run(HOME / case["script"], case["world_size"], args=case["args"], **settings).ranks[0]
    assert getattr(rank, f"peak_{case['metric']}_bytes") == pytest.approx(case["measured_bytes"], rel=case["tolerance"])
