"""Dry-runs one training step of every causal LM architecture in transformers, beside the same step on real tensors.

python benchmarks/models.py [--cuda] [ARCHITECTURE...]

The real peak is the largest sum of the profiler's allocation events. With --cuda each is also run on a simulated GPU.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models_step
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dryfit import DryfitError
from dryfit.job import JobSource
from dryfit.launch import Launcher
from dryfit.reports.api import load

TOLERANCE = 0.02
WORKERS = os.cpu_count()


def real_peak(architecture):
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the profiler announces itself
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            models_step.train_one_step(architecture)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    events = sorted((event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.nbytes())
    return max(itertools.accumulate(nbytes for _, nbytes in events))


def simulated_peak(launcher, architecture, device):
    job = {"script": models_step.__file__, "args": [architecture, device], "dry_run": {"target_device": device}}
    with tempfile.TemporaryDirectory() as folder:
        try:
            launcher.simulate(JobSource.of(job).build(), Path(folder), quiet=True)
        except DryfitError as error:
            return str(error).splitlines()[-1][:160]
        return load(folder).ranks[0].peak_allocated_bytes


def print_by_cause(title, results):
    causes = defaultdict(list)
    for architecture, result in results.items():
        if isinstance(result, str):
            causes[result].append(architecture)
    print(f"\n{title}: {len(results) - sum(map(len, causes.values()))} of {len(results)}")
    for cause, architectures in causes.items():
        print(f"  {', '.join(architectures)}: {cause}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--cuda", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # as in a dry run: some kernels take a buffer for each thread
    models_step.train_one_step("llama")  # so that the forks have nothing left to import
    with multiprocessing.get_context("fork").Pool(WORKERS, maxtasksperchild=1) as pool:
        real = dict(zip(args.architectures, pool.map(real_peak, args.architectures, chunksize=1), strict=True))
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print_by_cause("Run on real CPU tensors", real)
    names = [name for name, peak in real.items() if isinstance(peak, int)]

    with Launcher() as launcher, ThreadPoolExecutor(WORKERS) as threads:
        for device in ["cpu", "cuda"] if args.cuda else ["cpu"]:
            peaks = threads.map(simulated_peak, itertools.repeat(launcher), names, itertools.repeat(device))
            simulated = dict(zip(names, peaks, strict=True))
            print_by_cause(f"Of those, run with target_device {device}", simulated)
            if device == "cpu":
                errors = {name: peak / real[name] - 1 for name, peak in simulated.items() if isinstance(peak, int)}
                for limit in (0.001, TOLERANCE):
                    close = sum(abs(error) <= limit for error in errors.values())
                    print(f"Within {limit:.1%} of the real peak: {close} of {len(names)}")
                for name in sorted(errors, key=lambda name: -abs(errors[name])):
                    if abs(errors[name]) > TOLERANCE / 4:
                        print(f"  {name}: {errors[name]:+.2%} of {real[name] / 2**20:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
