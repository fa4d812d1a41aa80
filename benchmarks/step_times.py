"""Predicted against published step times, and how often two layouts come out in the measured order.

python benchmarks/step_times.py [WORD]           simulates the cases whose id has WORD; some need torchao or DeepSpeed
python benchmarks/step_times.py --keep FOLDER    keeps the runs there, and only times again those that it finds
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from itertools import combinations
from pathlib import Path

from dryfit.job import load_job
from dryfit.launch import Launcher
from dryfit.reports.api import load

HOME = Path(__file__).parent
TIE = 0.01  # measured times this close have no order


def simulate(launcher, case, folder):
    settings = {"virtual_world_size": case["world_size"], "gpu": case["gpu"], "alloc_conf": case["alloc_conf"]}
    script = str(HOME / case["script"])
    folder.mkdir(parents=True, exist_ok=True)
    job = load_job({"script": script, "args": case["args"], "dry_run": {**settings, "steps": 3}})
    launcher.simulate(job, folder, quiet=True)


def print_errors(title, results):
    if errors := [time.step_seconds / case["step_seconds"] - 1 for case, time in results]:
        mean, spread = statistics.fmean(map(abs, errors)), f"from {min(errors):+.1%} to {max(errors):+.1%}"
        print(f"\n{title}: {len(errors)} runs, mean error {mean:.1%}, {spread}.")


def print_order(times):
    """Each is a comparison, which is one model on one kind of machine; a name; and measured and predicted seconds."""
    rivals = defaultdict(list)
    for comparison, *rival in times:
        rivals[comparison].append(rival)
    pairs = []
    for first, second in (pair for group in rivals.values() for pair in combinations(group, 2)):
        measured, predicted = (first[column] / second[column] for column in (1, 2))
        if abs(measured - 1) > TIE:
            pairs.append((first[0], second[0], measured, predicted))
    wrong = [pair for pair in pairs if (pair[2] > 1) != (pair[3] > 1)]
    print(f"\nIn the measured order: {len(pairs) - len(wrong)} of {len(pairs)} pairs.")
    for first, second, measured, predicted in wrong:
        print(f"  {first} over {second}: measured {measured:.3f}, predicted {predicted:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    results = []
    print("| Case | GPUs | Measured, s | Predicted, s | Error |\n|---|---|--:|--:|--:|")
    with Launcher() as launcher, tempfile.TemporaryDirectory() as scratch:
        for case in json.loads((HOME / "step_times.json").read_text()):
            if args.word in case["id"]:
                folder = (args.keep or Path(scratch)) / case["id"]
                if not (folder / "rank_0").exists():
                    simulate(launcher, case, folder)
                run = load(folder)
                results.append((case, run.time))
                real, ours = case["step_seconds"], run.time.step_seconds
                where = f"{case['world_size']} x {run.device.name}"
                print(f"| {case['id']} | {where} | {real:.4g} | {ours:.4g} | {ours / real - 1:+.1%} |", flush=True)
    built_in = [(case, time) for case, time in results if "other_card" not in case]
    print_errors("All", results)
    print_errors("On cards that are built in", built_in)
    print_errors("Of those, held out", [pair for pair in built_in if pair[0].get("held_out")])
    # By the time for each token, where the batches differ.
    print_order(
        (
            case["comparison"],
            case["id"],
            *(seconds / case.get("tokens", 1) for seconds in (case["step_seconds"], time.step_seconds)),
        )
        for case, time in results
    )


if __name__ == "__main__":
    main()
