"""Opens saved runs."""

from pathlib import Path

from dryfit.reports.results import Rank, Run
from dryfit.trace.files import read_snapshot, snapshot_paths

__all__ = ["Rank", "Run", "load"]


def load(path: str | Path) -> Run:
    """The result in a run folder, a rank folder or a snapshot file."""
    ranks = []
    for file in snapshot_paths(Path(path)):
        snapshot = read_snapshot(file)
        metadata, summary = snapshot["metadata"], snapshot["summary"]
        usable = summary["usable_bytes"]
        headroom = None if usable is None else usable - summary["peak_reserved_bytes"]
        verdict = {"fits": None if headroom is None else headroom >= 0, "headroom_bytes": headroom}
        ranks.append(Rank.model_validate({**metadata, **summary, **verdict}))
    return Run.model_validate({"source": "dry_run", **metadata, "path": str(path), "ranks": ranks})
