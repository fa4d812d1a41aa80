"""PyTorch as a source: names, signatures, kernels and sample calls."""
