"""``dryfit.plan``, and the request that ``dryfit plan`` shares with it."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dryfit.errors import InputError
from dryfit.job import Job, JobSource
from dryfit.job.problems import did_you_mean
from dryfit.job.source import keyword_key
from dryfit.job.values import read_bytes
from dryfit.launch import Launcher
from dryfit.planner.questions import Question, ask, ask_argument
from dryfit.planner.results import Plans
from dryfit.planner.search import Search
from dryfit.planner.space import KEYS, value_in
from dryfit.planner.trials import OnProgress, Simulate, Trials, simulating_with

DEFAULT_TOP = 3
MAX_TOP = 50


def plan(
    job: str | os.PathLike[str] | Mapping[str, Any],
    /,
    *,
    top: int = DEFAULT_TOP,
    pin: Collection[str] = (),
    headroom: int | str = 0,
    find: str | None = None,
    vary: str | None = None,
    values: str | Sequence[int] | None = None,
    **overrides: Any,
) -> Plans:
    """Configurations of a job that fit its device, best first; the keywords are the options of ``dryfit plan``.

    Other keywords are overrides, as for ``simulate``. A setting that is overridden or named in ``pin`` is not varied.
    """
    if callable(job):
        raise InputError("plan needs a job file, a mapping or a script. For a function, call simulate in a loop.")
    source = JobSource.of(job).with_keywords(overrides)
    pins = [pin] if isinstance(pin, str) else pin
    overridden = varied_keys_in(JobSource().with_keywords(overrides))
    return Request(source, top, pins, overridden, headroom, find, vary, values).run()


def varied_keys_in(source: JobSource) -> list[str]:
    return [key for key in KEYS.values() if source.get(key) is not None]


class Request:
    """A question for the planner. Making one checks it, without importing torch."""

    def __init__(
        self,
        source: JobSource,
        top: int = DEFAULT_TOP,
        pins: Collection[str] = (),
        overridden: Collection[str] = (),
        headroom: int | str = 0,
        find: str | None = None,
        vary: str | None = None,
        values: str | Sequence[int] | None = None,
    ) -> None:
        if not 1 <= top <= MAX_TOP:
            raise InputError(f"--top takes a number from 1 to {MAX_TOP}, not {top}.")
        try:
            self.headroom_bytes = read_bytes(headroom)
        except ValueError as error:
            raise InputError(f"--headroom: {error}") from None
        job = source.build()
        if not job.dry_run.enabled:
            raise InputError("dry_run.enabled is false, so nothing can be simulated. Add --dry_run.enabled=true.")
        # Every plan repeats these, so that its overrides are all that has to be pasted.
        self.always = {key: value_in(job, key) for key in overridden}
        # Which rank is the worst changes with the layout. A script's author knows its ranks, and keeps the choice.
        if job.dry_run.ranks != "auto" and (job.model is not None or find):
            self.always["dry_run.ranks"] = "auto"
        self.source, self.job, self.top = source.updated(self.always), job, top
        self.pinned = {*overridden, *(key for name in pins for key in pinned_keys(name))}
        self.question = _question(job, self.source, find, vary, values)

    def run(self, on_progress: OnProgress | None = None, simulate: Simulate | None = None) -> Plans:
        if simulate is None:
            with Launcher() as launcher, self.source.locating_errors():
                return self.run(on_progress, simulating_with(launcher))
        trials = Trials(self.source, simulate, self.headroom_bytes, on_progress)
        if self.question is not None:
            return self.question.answer(trials, self.always)
        return Search(self.job, trials, self.pinned, self.always).run(self.top)


def _question(
    job: Job, source: JobSource, find: str | None, vary: str | None, values: str | Sequence[int] | None
) -> Question | None:
    if find and vary:
        raise InputError("--find and --vary are two questions. Ask one at a time.")
    if vary:
        return ask_argument(vary, values, job)
    if values is not None:
        raise InputError("--values gives the values of a script's argument, so it needs --vary.")
    if find:
        return ask(find, job, source)
    if job.model is None:
        raise InputError(
            "A script's settings are its own. Name a numeric argument to search, as in "
            "`dryfit plan --vary=--batch-size train.py`, or use --find devices."
        )
    return None


def pinned_keys(name: str) -> list[str]:
    """The varied keys that a key, its last part or a section stands for."""
    wanted = keyword_key(name.strip().lstrip("-").replace("-", "_"))
    keys = [key for key in KEYS.values() if wanted in (key, *key.split("."))]
    if not keys:
        hint = did_you_mean(wanted, [*KEYS.values(), *(key.rpartition(".")[2] for key in KEYS.values())])
        raise InputError(f"--pin {name}: the planner does not vary that.{hint} It varies {', '.join(KEYS.values())}.")
    return keys
