"""How long `dryfit plan` takes, and whether its best plan reproduces under `dryfit run`.

python benchmarks/planner.py [8b] [70b] [moe]
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

MODELS = Path(__file__).resolve().parents[1] / "examples" / "models"
JOBS = {
    "8b": "llama3_8b.json --gpu a100-40gb --world-size 8 --training.seq_len=8192",
    "70b": "llama3_70b.json --gpu h100-80gb --world-size 64 --training.seq_len=8192",
    "moe": "qwen3_30b_a3b.json --gpu h100-80gb --world-size 16 --training.seq_len=8192",
}


def dryfit(*words: str) -> dict:
    done = subprocess.run(
        [sys.executable, "-m", "dryfit", *words, "--json"], cwd=MODELS, capture_output=True, text=True
    )
    if done.returncode not in (0, 3):
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(names: list[str]) -> None:
    for name in names:
        job = ["--model", *JOBS[name].split(), "--dry_run.snapshot.enabled=false"]
        cpu, wall = cpu_seconds(), time.monotonic()
        found = dryfit("plan", *job)
        cpu, wall = cpu_seconds() - cpu, time.monotonic() - wall
        best = found["plans"][0]
        again = dryfit("run", *job, *(f"--{key}={json.dumps(value)}" for key, value in best["overrides"].items()))
        same = max(rank["peak_reserved_bytes"] for rank in again["ranks"]) == best["peak_reserved_bytes"]
        print(
            f"{name}: {len(found['plans'])} plans from {found['simulated']} simulations; "
            f"{cpu:.0f} CPU s ({cpu / 2:.0f} s on each of 2 cores), {wall:.0f} s wall; "
            f"the best {'reproduces' if same and again['fits'] else 'DOES NOT REPRODUCE'}: {best['overrides']}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["8b"])
