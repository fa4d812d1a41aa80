"""Calls the factory that a section names with ``_target_``."""

import importlib
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from dryfit.job import Job
from dryfit.job.problems import KeyProblem
from dryfit.job.sections import TargetSection
from dryfit.trainer.notes import first_line


def import_first(job: Job) -> None:
    """Import what ``dry_run.imports`` names, which may register operators or model types."""
    for name in job.dry_run.imports:
        is_file = name.endswith(".py")
        sys.path.append(str(Path(name).parent) if is_file else job.folder)
        try:
            importlib.import_module(Path(name).stem if is_file else name)
        except ModuleNotFoundError as error:
            raise KeyProblem("dry_run.imports", f"{name} cannot be imported: {first_line(error)}.") from None


def call_target(key: str, section: TargetSection, folder: str, *first: Any) -> Any:
    """Call it with ``first`` and the section's other keys. An error inside the factory keeps its traceback."""
    key, name = f"{key}._target_", str(section.target)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise KeyProblem(
            key, f"{name} cannot be imported: {first_line(error)}. Modules are looked for in {folder} first."
        ) from None
    if not callable(factory):
        raise KeyProblem(key, f"{name} is not a function or a class.")
    try:
        inspect.signature(factory).bind(*first, **section.arguments)
    except TypeError as error:
        raise KeyProblem(key, f"{name} does not take the section's other keys: {error}.") from None
    return factory(*first, **section.arguments)
