"""The predicted time of a run's step, and the sentences that the terminal and the page say about it."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dryfit.job.devices import DeviceSpec
from dryfit.reports import time_left_out
from dryfit.reports.hardware import saved_device, saved_settings
from dryfit.reports.results import RankTime, Run, StepTime
from dryfit.timing import Step, time_steps
from dryfit.timing.throughput import count_tokens, model_flops
from dryfit.trace.schedule import Entry, Kernel

# Predicted over measured, less one, at its lowest and highest on built-in cards: `python benchmarks/step_times.py`.
_ERROR_RANGE = (-0.24, 0.11)
_CONVOLUTIONAL_ERROR_RANGE = (-0.21, 0.32)  # `python benchmarks/vision_times.py`
PARTS = {
    "compute": "compute",
    "communication": "exposed communication",
    "transfer": "exposed host copies",
    "bubble": "waiting for other ranks (bubble)",
    "host": "waiting for the host",
}
_NO_RATES = (
    "No step time: {name} has no rates. Measure them with `dryfit calibrate` and pass its file to --gpu, or borrow "
    "another card's efficiency with --dry_run.gpu.half_tflops=N --dry_run.gpu.memory_gbps=N from the data sheet."
)


class Prediction(NamedTuple):
    """A time and the steps behind it, or else perhaps a note on why there is none."""

    time: StepTime | None = None
    note: str = ""
    steps: Mapping[int, Step] = {}


def predict(
    metadata: dict[str, Any], schedules: Mapping[int, Sequence[Entry]], device: DeviceSpec | None = None
) -> Prediction:
    """`device` takes the place of the one that the run was made for."""
    job, settings = metadata.get("job") or {}, saved_settings(metadata)
    if not any(schedules.values()) or "gpu" not in settings or settings.get("target_device") == "cpu":
        return Prediction()
    device = saved_device(metadata, device)
    if device is None or not device.has_rates:
        return Prediction(note=_NO_RATES.format(name=device.name if device else "this device"))
    steps = time_steps(schedules, device)
    if not steps:
        return Prediction()

    seconds = max(step.seconds for step in steps.values())
    # Ranks that wait for each other take equally long. The one that holds them up is the one that waits least.
    slowest = max(steps.values(), key=lambda step: round((step.seconds - step.bubble) / seconds, 3))
    tokens = _tokens(job, steps[min(steps)], metadata.get("world_size") or 1)
    flops = fmean(map(model_flops, steps.values()))
    parts = _rank_time(slowest).model_dump()
    parts["bubble_seconds"] += seconds - slowest.seconds
    parts["step_seconds"] = seconds
    kernels = _distinct_kernels(steps.values())
    convolves = any(kernel.kind == "convolution" for kernel in kernels)
    time = StepTime(
        **parts,
        tokens_per_step=tokens,
        tokens_per_second=tokens / seconds if tokens else None,
        mfu=flops / seconds / (device.half_tflops * 1e12) if flops else None,
        error_range=_CONVOLUTIONAL_ERROR_RANGE if convolves else _ERROR_RANGE,
        left_out=(
            *time_left_out.ALWAYS,
            *time_left_out.of_schedule(settings, slowest, steps, schedules[slowest.rank]),
            *time_left_out.of_hardware(kernels, device),
            *time_left_out.of_kernels(kernels),
        ),
        ranks=tuple(map(_rank_time, steps.values())),
    )
    return Prediction(time, steps=steps)


def _rank_time(step: Step) -> RankTime:
    parts = {f"{name}_seconds": getattr(step, name) for name in (*PARTS, "hidden_communication")}
    return RankTime(rank=step.rank, step=step.number, step_seconds=step.seconds, **parts)


def _tokens(job: dict[str, Any], first_rank: Step, world_size: int) -> int | None:
    if job.get("model") and (training := job.get("training")):
        return training["global_batch_size"] * training["seq_len"]
    return count_tokens(first_rank, world_size)


def _distinct_kernels(steps: Collection[Step]) -> list[Kernel]:
    repeated = {like for step in steps for like in step.repetitions.values()}
    parts = [*(step.launches for step in steps), *(like.launches for like in repeated)]
    # By id, since hashing a kernel is slow.
    return list({id(entry.subject): entry.subject for part in parts for entry in part.entries}.values())


def format_seconds(seconds: float) -> str:
    """Three significant figures, which is more than the prediction has."""
    if seconds >= 100 or seconds < 1e-8:
        return f"{seconds:,.0f} s"
    scale, unit = next((pair for pair in ((1, "s"), (1e3, "ms")) if seconds * pair[0] >= 0.9995), (1e6, "us"))
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def format_rate(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.10g}"


def headline(time: StepTime) -> str:
    subject = "Predicted step" if time.step is not None else "Predicted time after set-up"
    figures = [format_seconds(time.step_seconds)]
    if time.tokens_per_second:
        figures.append(f"{format_rate(time.tokens_per_second)} tokens/s")
    if time.mfu and time.mfu >= 0.005:
        figures.append(f"{time.mfu:.0%} MFU")
    return f"{subject}: {', '.join(figures)}"


def split(time: RankTime) -> str:
    shares = {label: getattr(time, f"{name}_seconds") / time.step_seconds for name, label in PARTS.items()}
    return ", ".join(f"{share:.0%} {label}" for label, share in shares.items() if share >= 0.005)


def caveat(run: Run) -> str:
    assert run.time is not None
    left_out = list(run.time.left_out)
    if any(rank.flushes for rank in run.ranks):
        left_out.append("stalls to flush the cache")
    if any(len(rank.devices) > 1 for rank in run.ranks):
        left_out.append("overlap between the devices of one process")
    return f"{measured_error(run.time.error_range)} Left out: {', '.join(left_out)}."


def measured_error(error_range: tuple[float, float]) -> str:
    return "On published runs of built-in cards, predictions were off by {:+.0%} to {:+.0%}.".format(*error_range)
