"""The one-screen report."""

from dryfit.reports.results import Run


def print_run(run: Run, next_command: str | None = None) -> None:
    rank = run.worst
    print(run.fits, run.headroom_bytes, rank.peak_allocated_bytes, rank.peak_reserved_bytes, rank.at_peak)
