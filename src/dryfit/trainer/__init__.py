"""The trainer that a job file describes: an ordinary torchrun program, which does not know when it is simulated."""

from dryfit.trainer.loop import train

__all__ = ["train"]
