"""What the trainer tells the user about a job. Whoever runs it may listen on this logger."""

import logging

logger = logging.getLogger("dryfit.trainer")


def note(text: str) -> None:
    logger.warning(text)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    return text[:300].rstrip(".") or type(error).__name__
