"""The errors that dryfit raises on purpose. Each message names the cause and the fix."""


class DryfitError(Exception):
    """Base of every error that dryfit reports as a message and not as a traceback."""

    exit_status = 1


class InputError(DryfitError):
    """An option, file or name given by the user cannot be used."""

    exit_status = 2


class SimulationError(DryfitError):
    """The script or the simulation failed."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    return text[:300].rstrip(".") or type(error).__name__
