"""The largest micro-batch, the longest sequence, the fewest devices, and the largest value of a script's argument."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dryfit.errors import InputError
from dryfit.job import Job, JobSource
from dryfit.job.model_config import model_shape
from dryfit.job.problems import did_you_mean, divisors
from dryfit.planner.boundary import find_boundary
from dryfit.planner.results import Answer, Plans
from dryfit.planner.trials import Overrides, Trials

_LARGEST_ARGUMENT = 2**20
_LONGEST_SEQUENCE = 2**24
_LARGEST_WORLD = 2**14


@dataclass(frozen=True)
class Question:
    name: str
    values: Sequence[int]  # from the least memory to the most
    start: int
    overrides: Callable[[int], Overrides]
    limit: str  # why the values end
    size: Callable[[int], float] = float
    notes: tuple[str, ...] = ()

    def answer(self, trials: Trials, always: Overrides) -> Plans:
        found = find_boundary(
            self.values,
            self.size,
            self.start,
            lambda values: trials.run([always | self.overrides(value) for value in values]),
        )
        notes = [*self.notes, self.limit] if found.plan and found.beyond is None else self.notes
        return trials.result([found.plan] if found.plan else [], Answer(self.name, found.value, found.beyond), notes)


def ask(find: str, job: Job, source: JobSource) -> Question:
    askers = {"micro-batch": _micro_batch, "seq-len": _sequence, "devices": _devices}
    name = find.lower().replace("_", "-")
    if name not in askers:
        raise InputError(f"--find takes {', '.join(askers)}, not {find!r}.{did_you_mean(name, askers)}")
    if job.model is None and name != "devices":
        raise InputError(f"A script sets its own {name}. Name the argument that does, as in --vary=--batch-size.")
    return askers[name](job, source)


def _valid(source: JobSource, key: str, values: Sequence[int]) -> list[int]:
    return [value for value in values if source.updated({key: value}).is_valid()]


def _round_numbers(first: int, last: int, unit: int) -> list[int]:
    """Multiples of ``unit``, in steps that double so that they stay within about 3% of the value."""
    numbers, step = [first], unit
    while numbers[-1] + step <= last:
        numbers.append(numbers[-1] + step)
        step *= 2 if numbers[-1] >= 64 * step else 1
    return numbers


def _micro_batch(job: Job, source: JobSource) -> Question:
    key, each = "training.micro_batch_size", job.training.micro_batch_size * job.topology.accumulation
    values: Sequence[int] = range(1, _LARGEST_ARGUMENT + 1)
    limit, notes = f"The search ends at {_LARGEST_ARGUMENT:,}.", "The global batch grows with the micro-batch."
    if source.get("training.global_batch_size") is not None:
        values = _valid(source, key, divisors(each))
        limit = "Memory is not the limit: the global batch allows no larger micro-batch."
        notes = f"Only divisors of the {each} sequences per data-parallel rank keep the global batch."
    start = job.training.micro_batch_size
    return Question("largest micro-batch", values, start, lambda value: {key: value}, limit, notes=(notes,))


def _sequence(job: Job, source: JobSource) -> Question:
    key, shape = "training.seq_len", model_shape(job.model)
    longest = shape.positions if shape.positions and not shape.rotary else _LONGEST_SEQUENCE
    unit = 32 * job.accelerator.cp_size * (job.accelerator.tp_size if job.accelerator.sequence_parallel else 1)
    values = _valid(source, key, sorted({*_round_numbers(min(unit, longest), longest, unit), longest}))
    limit = f"Memory is not the limit: the model has {longest:,} positions."
    notes = [f"The model's config declares {shape.positions:,} positions."] if shape.positions and shape.rotary else []
    synthetic: Overrides = {}
    if job.dataset.data_path or job.dataset.target:
        synthetic = {"dataset": None}
        notes.append("Full-length synthetic sequences stand in for the dataset, whose own may be shorter.")
    start = job.training.seq_len
    return Question("longest sequence", values, start, lambda value: {key: value} | synthetic, limit, notes=(*notes,))


def _devices(job: Job, source: JobSource) -> Question:
    key, node, given = "dry_run.virtual_world_size", job.device.devices_per_node, job.dry_run.virtual_world_size
    counts = sorted({*range(1, node), *range(node, max(_LARGEST_WORLD, given) + 1, node), given}, reverse=True)
    values = _valid(source, key, counts)
    limit = f"The job's parallel sizes allow no fewer than {values[-1]}."
    notes = [f"Counts up to {node} were considered, then whole nodes of {node}."]
    if job.model is not None:
        follows = source.get("training.global_batch_size") is None
        notes.append("The global batch follows the count." if follows else "Only counts that keep the global batch.")
    return Question("fewest devices", values, given, lambda count: {key: count}, limit, lambda n: 1 / n, (*notes,))


def ask_argument(name: str, span: str | Sequence[int] | None, job: Job) -> Question:
    if job.model is not None:
        raise InputError("--vary names an argument of a script. For a model, use --find micro-batch or seq-len.")
    values = _span(span)
    before, written, after = _split_at(name, job.args)

    def overrides(value: int) -> Overrides:
        return {"args": [*before[:-1], f"{before[-1]}{value}", *after]}

    start = int(written) if written.isdecimal() else values[0]
    limit = f"The range ends at {values[-1]:,}. If memory hardly moved, the script may be ignoring the argument."
    return Question(f"largest {name if not name.isdecimal() else 'argument ' + name}", values, start, overrides, limit)


def _span(span: str | Sequence[int] | None) -> Sequence[int]:
    if span is None:
        return range(1, _LARGEST_ARGUMENT + 1)
    values: Sequence[int] = ()
    if not isinstance(span, str):
        values = span if isinstance(span, range) and span.step > 0 else sorted(set(span))
    elif match := re.fullmatch(r"(\d{1,12}):(\d{1,12})(?::([1-9]\d{0,11}))?", span.strip()):
        values = range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    elif re.fullmatch(r"\d{1,12}(,\d{1,12})*", listed := span.replace(" ", "")):
        values = sorted({int(value) for value in listed.split(",")})
    if not values or values[0] < 1:
        raise InputError(
            f"--values takes FIRST:LAST, FIRST:LAST:STEP or a list such as 1,2,4, all above 0, not {span!r}."
        )
    return values


def _split_at(name: str, args: list[str]) -> tuple[list[str], str, list[str]]:
    """The words before the argument's value, of which the last is joined to it; the value; the words after."""
    if name.isdecimal():
        if not 1 <= int(name) <= len(args):
            raise InputError(f"--vary {name} is a position, but the script has {len(args)} arguments.")
        return [*args[: int(name) - 1], ""], args[int(name) - 1], args[int(name) :]
    flags = [name] if name.startswith("-") else [f"--{name}", f"-{name}", name]
    for index in reversed(range(len(args))):
        flag, equals, value = args[index].partition("=")
        if flag in flags and equals:
            return [*args[:index], f"{flag}="], value, args[index + 1 :]
        if flag in flags and flag.startswith("-") and index + 1 < len(args):
            return [*args[: index + 1], ""], args[index + 1], args[index + 2 :]
    return [*args, flags[0], ""], "", []
