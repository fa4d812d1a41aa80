"""What the trainer tells the user about a job. Whoever runs it may listen on this logger."""

import logging

logger = logging.getLogger("dryfit.trainer")


def note(text: str) -> None:
    logger.warning(text)
