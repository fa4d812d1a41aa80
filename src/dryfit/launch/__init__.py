"""Runs each simulated rank in a process of its own. Only those processes import torch."""

from dryfit.launch.launcher import Launcher

__all__ = ["Launcher"]
