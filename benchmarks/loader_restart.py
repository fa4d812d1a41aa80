"""What it costs to take one batch from each of two data loaders with four workers: python benchmarks/loader_restart.py

The GPT-2 runs of rasbt/LLMs-from-scratch in step_times.json do so inside their timer, whenever they evaluate.
"""

import statistics
import timeit

import torch
import torch._dynamo  # A fork takes longer in a process that has loaded the compiler.
from torch.utils.data import DataLoader, TensorDataset

STEPS_BETWEEN = 15

if __name__ == "__main__":
    tokens = torch.randint(50257, (400, 1024))
    loaders = [DataLoader(TensorDataset(tokens, tokens), batch_size=8, num_workers=4) for _ in range(2)]
    times = timeit.repeat(lambda: [next(iter(loader)) for loader in loaders], number=1, repeat=21)
    milliseconds = statistics.median(times) * 1e3
    print(f"{milliseconds:.0f} ms, or {milliseconds / STEPS_BETWEEN:.1f} ms a step")
