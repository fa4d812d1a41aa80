"""Three small workloads whose complete CUDA allocation histories are public."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn


def normalise(scores):
    top = scores.max(-1, keepdim=True).values
    mass = (scores - top).exp()
    return mass / mass.sum(-1, keepdim=True)


def attend(q, k, v):
    scores = torch.einsum("bqd,bkd->bqk", q, k) / math.sqrt(q.size(-1))
    probs = normalise(scores)
    return torch.einsum("bqk,bkd->bqd", probs, v)


def attention(device, shrink):
    """One forward and backward pass of attention with a materialised score matrix."""
    q, k, v = (torch.randn(8, 4096 // shrink, 16, device=device, requires_grad=True) for _ in range(3))
    seen = attend(q, k, v)
    seen.sum().backward()


def cross_entropy(device, shrink):
    """One forward and backward pass of cross entropy over a large vocabulary."""
    rows, vocab = 1024 // shrink, 128_000 // shrink
    scores = torch.randn(rows, vocab, dtype=torch.bfloat16, device=device, requires_grad=True)
    labels = torch.randint(vocab, (rows,), device=device)
    F.cross_entropy(scores, labels).backward()


def linear(device, shrink):
    """Three forward passes; each result keeps its input alive until the next replaces it."""
    layer = nn.Linear(10_000 // shrink, 50_000 // shrink, device=device)
    for _ in range(3):
        batch = torch.randn(5_000 // shrink, layer.in_features, device=device)
        result = layer(batch)
    print("result:", tuple(result.shape))


WORKLOADS = {"attention": attention, "cross-entropy": cross_entropy, "linear": linear}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--shrink", type=int, default=1, help="divide the large sizes by this")
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    WORKLOADS[args.workload](args.device, args.shrink)
    if args.device.type == "cuda":
        print(f"peak allocated: {torch.cuda.max_memory_allocated()} bytes")
        print(f"peak reserved: {torch.cuda.max_memory_reserved()} bytes")


if __name__ == "__main__":
    main()
