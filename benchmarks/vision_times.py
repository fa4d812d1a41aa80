"""Predicted against published times of a forward pass of image models on an RTX 4090. Needs timm.

python benchmarks/vision_times.py [WORD] [--keep FOLDER]

vision_times.json has each model's batch and milliseconds under float16 autocast, from results/benchmark-infer-amp-* of
huggingface/pytorch-image-models aa4b5850: channels first and compiled on torch 2.9.1, channels last on torch 2.4.
The held-out models are a random sample of those that all three files list.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from dryfit.job import load_job
from dryfit.launch import Launcher
from dryfit.reports.api import load

MODES = ("nchw", "nhwc", "compiled")


def infer(name, size, batch, mode):
    """Runs on the simulated device."""
    import timm
    import torch

    layout = torch.channels_last if mode == "nhwc" else torch.contiguous_format
    model = timm.create_model(name).to("cuda", memory_format=layout).eval()
    images = torch.empty(batch, 3, size, size, device="cuda", memory_format=layout)
    with torch.inference_mode(), torch.autocast("cuda"):
        (torch.compile(model) if mode == "compiled" else model)(images)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the runs with this in their name")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    job, errors = load_job({"module": "vision", "dry_run": {"gpu": "rtx-4090"}}), defaultdict(list)
    print("| Run | Measured, ms | Predicted, ms | Error |\n|---|--:|--:|--:|")
    with Launcher() as launcher, tempfile.TemporaryDirectory() as scratch:
        for case in json.loads(Path(__file__).with_suffix(".json").read_text()):
            part = "held-out" if case.get("held_out") else "studied"
            for mode in MODES:
                if args.word not in (name := f"{part}-{mode}-{case['model']}"):
                    continue
                (batch, real), folder = case[mode], (args.keep or Path(scratch)) / name
                folder.mkdir(parents=True, exist_ok=True)
                function = partial(infer, case["model"], case["size"], batch, mode)
                launcher.simulate(job, folder, function=function, quiet=True)
                ours = load(folder).time.compute_seconds * 1e3
                errors[part, mode].append(ours / real - 1)
                print(f"| {name} | {real:.1f} | {ours:.1f} | {ours / real - 1:+.0%} |", flush=True)
    for (part, mode), found in errors.items():
        mean = statistics.fmean(map(abs, found))
        print(f"{part}, {mode}: mean error {mean:.1%} on {len(found)}, from {min(found):+.0%} to {max(found):+.0%}")


if __name__ == "__main__":
    main()
