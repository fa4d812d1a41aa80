"""Predicted against measured times of single operators.

python benchmarks/kernel_times.py [--each]

kernel_times.json lists ATen calls with the microseconds that their kernels took on a real card. A tensor is written as
its dtype, its shape, and its strides if it is not contiguous.
"""

import argparse
import json
import re
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from dryfit.job import load_job
from dryfit.job.devices import CATALOGUE
from dryfit.launch import Launcher
from dryfit.timing.kernels import device_seconds
from dryfit.trace.saved.files import rank_files, read_snapshot
from dryfit.trace.schedule import EVERY_STREAM, LAUNCH, SYNC, decode_schedule

SETS = json.loads(Path(__file__).with_suffix(".json").read_text())


def make_calls(calls):
    """Runs on the simulated device. A sync ends each call's part of the schedule."""
    import torch

    def build(item):
        if isinstance(item, list):
            return [build(part) for part in item]
        if not isinstance(item, str):
            return item
        dtype, shape, strides = re.fullmatch(r"(\w+)(\[.*?\])(\[.*\])?", item).groups()
        where = {"dtype": getattr(torch, dtype), "device": "cuda"}
        if strides:
            return torch.empty_strided(json.loads(shape), json.loads(strides), **where)
        return torch.empty(json.loads(shape), **where)

    for name, args, _ in calls:
        getattr(torch.ops.aten, name)(*build(args))
        torch.cuda.synchronize()


def predict(launcher, measured):
    """The microseconds of each call in a set."""
    job = load_job({"module": "kernels", "dry_run": {"gpu": measured["gpu"]}})
    with tempfile.TemporaryDirectory() as folder:
        launcher.simulate(job, Path(folder), function=partial(make_calls, measured["calls"]), quiet=True)
        schedule = decode_schedule(read_snapshot(rank_files(Path(folder))[0]))
    microseconds = [0.0]
    for entry in schedule:
        if entry.action == LAUNCH:
            microseconds[-1] += 1e6 * device_seconds(entry.subject, CATALOGUE[measured["gpu"]])
        elif entry.action == SYNC and entry.stream == EVERY_STREAM:
            microseconds.append(0.0)
    return microseconds[: len(measured["calls"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="print every call")
    args = parser.parse_args()
    errors = defaultdict(list)
    with Launcher() as launcher:
        for measured in SETS:
            for (name, given, real), ours in zip(measured["calls"], predict(launcher, measured), strict=True):
                for group in ("all", measured["id"]):
                    errors[group].append(ours / real - 1)
                if args.each:
                    print(f"{ours / real - 1:+5.0%} {real:8.1f} us  {measured['gpu']} {name} {given}")
    print("| Set | Calls | Mean error | Range |\n|---|--:|--:|---|")
    for group, found in errors.items():
        spread = f"{min(found):+.0%} to {max(found):+.0%}"
        print(f"| {group} | {len(found)} | {statistics.fmean(map(abs, found)):.1%} | {spread} |")


if __name__ == "__main__":
    main()
