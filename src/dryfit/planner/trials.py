"""Simulates candidates side by side, and keeps what became of each."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dryfit.cores import usable_cores
from dryfit.errors import DryfitError, InputError
from dryfit.job import Job, JobSource
from dryfit.launch.launcher import Launcher
from dryfit.planner.cost import traced_cost
from dryfit.planner.results import Answer, Failure, Plan, Plans
from dryfit.reports.api import load
from dryfit.reports.results import Run

Overrides = dict[str, Any]
Simulate = Callable[[Job], Run]
OnProgress = Callable[[int, int, int], None]  # finished, started, fitting


def simulating_with(launcher: Launcher) -> Simulate:
    def simulate(job: Job) -> Run:
        with tempfile.TemporaryDirectory(prefix="dryfit-plan-", ignore_cleanup_errors=True) as staging:
            launcher.simulate(job, Path(staging), quiet=True)
            return load(staging).model_copy(update={"path": None})

    return simulate


class Trials:
    def __init__(
        self, source: JobSource, simulate: Simulate, headroom_bytes: int = 0, on_progress: OnProgress | None = None
    ) -> None:
        self.source, self.headroom_bytes = source, headroom_bytes
        self._simulate, self._on_progress = simulate, on_progress
        self._started = 0
        self._errors: list[DryfitError] = []
        self.finished: list[Plan] = []
        self.failures: list[Failure] = []

    def job_for(self, overrides: Overrides) -> Job | None:
        """The job with these overrides, or None if it would be refused."""
        try:
            # Raising at capacity would hide by how much a candidate misses.
            return self.source.updated({**overrides, "dry_run.oom": "report"}).build()
        except InputError:
            return None

    def run(self, candidates: Sequence[Overrides]) -> list[Plan | None]:
        """Each candidate's result, in order; None where the simulation failed."""
        self._started += len(candidates)
        self._report()
        # One more than the cores, so that a round of three on two cores leaves neither idle.
        pool = ThreadPoolExecutor(usable_cores() + 1)
        try:
            return list(pool.map(self._try, candidates))
        except KeyboardInterrupt:
            self._on_progress = None
            raise
        finally:
            # On Ctrl-C the threads end when the launcher stops their ranks.
            pool.shutdown(wait=False, cancel_futures=True)

    def _try(self, overrides: Overrides) -> Plan | None:
        job = self.job_for(overrides)
        assert job is not None
        try:
            run = self._simulate(job)
        except DryfitError as error:
            self._errors.append(error)
            self.failures.append(Failure(overrides, str(error)))
            self._report()
            return None
        fits = bool(run.fits) and (run.headroom_bytes or 0) >= self.headroom_bytes
        plan = Plan(overrides, run, traced_cost(job, run), fits)
        self.finished.append(plan)
        self._report()
        return plan

    def _report(self) -> None:
        if self._on_progress is not None:
            fitting = sum(plan.fits for plan in self.finished)
            self._on_progress(len(self.finished) + len(self.failures), self._started, fitting)

    @property
    def first_error(self) -> DryfitError:
        return self._errors[0] if self._errors else InputError("No valid configuration is left to try. Pin fewer keys.")

    def result(self, plans: Sequence[Plan], answer: Answer | None = None, notes: Sequence[str] = ()) -> Plans:
        if not self.finished:
            # Not one candidate ran, so the fault is the job's.
            raise self.first_error
        closest = None if plans else max(self.finished, key=lambda plan: plan.headroom_bytes)
        simulated = len(self.finished) + len(self.failures)
        return Plans(tuple(plans), closest, simulated, tuple(self.failures), answer, tuple(notes))
