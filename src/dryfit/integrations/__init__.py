"""What third-party libraries need in order to run on the simulated device. Each patch states its reason."""

from dryfit.integrations import (
    distributed_checkpoints,
    flash_attention,
    flex_attention,
    hub_downloads,
    hub_kernels,
    initializers,
    numpy_files,
    pretrained,
    safetensors_files,
    torch_files,
    torchtitan,
    triton_kernels,
    unsupported,
)
from dryfit.integrations.blanks import Assume
from dryfit.integrations.unsupported import explain_failure
from dryfit.patching import Patches

__all__ = ["explain_failure", "install"]

_INTEGRATIONS = (
    torch_files,
    torchtitan,
    safetensors_files,
    distributed_checkpoints,
    hub_downloads,
    hub_kernels,
    initializers,
    numpy_files,
    pretrained,
    flash_attention,
    flex_attention,
    triton_kernels,
    unsupported,
)


def install(assume: Assume) -> None:
    """Patch libraries as they get imported. ``assume(what)`` lists a guess at the user's current line."""
    patches = Patches()
    for integration in _INTEGRATIONS:
        integration.install(patches, assume)
    patches.spread()
