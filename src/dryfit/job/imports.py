"""The user's own modules that a job names."""

import importlib
import sys
from pathlib import Path

from dryfit.errors import first_line
from dryfit.job.problems import KeyProblem
from dryfit.job.spec import Job


def import_first(job: Job) -> None:
    """Import what ``dry_run.imports`` names, which may register operators or model types."""
    for name in job.dry_run.imports:
        is_file = name.endswith(".py")
        sys.path.append(str(Path(name).parent) if is_file else job.folder)
        try:
            importlib.import_module(Path(name).stem if is_file else name)
        except ModuleNotFoundError as error:
            raise KeyProblem("dry_run.imports", f"{name} cannot be imported: {first_line(error)}.") from None
