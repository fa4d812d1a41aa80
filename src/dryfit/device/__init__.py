"""The simulated accelerator and world. Importing this package changes nothing; ``session.install`` does."""

from dryfit.device.tensor_api import is_dataless

__all__ = ["is_dataless"]
