"""Counts of what a step does: the planner estimates its cost from them, and operator coverage lists them."""

from collections import Counter
from typing import Any


class Work:
    def __init__(self) -> None:
        self.flops: Counter[str] = Counter()
        self.collectives: Counter[tuple[str, int, int, int]] = Counter()
        self.memory_bytes = self.kernels = self.to_host_bytes = self.to_device_bytes = 0

    def as_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "flops": dict(self.flops),
            "collectives": [
                {"op": op, "group_size": size, "group_stride": stride, "bytes": nbytes * count, "count": count}
                for (op, size, stride, nbytes), count in self.collectives.items()
            ],
        }


class Tally:
    def __init__(self) -> None:
        self.step = Work()
        self.last_step: Work | None = None
        self.operators: Counter[tuple[str, str, str, str]] = Counter()

    def next_step(self) -> None:
        self.last_step, self.step = self.step, Work()

    def summary(self) -> dict[str, Any]:
        return {
            "work": (self.last_step or self.step).as_dict(),
            "operators": [
                {"op": op, "module": module, "where": where, "phase": phase, "count": count}
                for (op, module, where, phase), count in self.operators.items()
            ],
        }


tally = Tally()
