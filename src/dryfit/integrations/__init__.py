"""What third-party libraries need in order to run on the simulated device. Each patch states its reason."""

from collections.abc import Callable

from dryfit.guard.patching import Patches


def install(assume: Callable[[str], None]) -> Patches:
    """Patch libraries as they get imported. ``assume(what)`` lists a guess at the user's current line."""
    from dryfit.integrations import hub_downloads, pretrained, safetensors_files, torch_files

    patches = Patches()
    for integration in (torch_files, safetensors_files, hub_downloads, pretrained):
        integration.install(patches, assume)
    patches.spread()
    return patches
