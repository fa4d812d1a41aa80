"""The errors that dryfit raises on purpose. Each message names the cause and the fix."""


class DryfitError(Exception):
    """Base of every error that dryfit reports as a message and not as a traceback."""

    exit_status = 1


class InputError(DryfitError):
    """An option, file or name given by the user cannot be used."""

    exit_status = 2


class SimulationError(DryfitError):
    """The script or the simulation failed."""
