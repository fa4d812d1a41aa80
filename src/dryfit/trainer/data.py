"""This rank's micro-batches, on the host: synthetic, or the first of a file or of the user's loader."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dryfit.errors import InputError
from dryfit.job import Job
from dryfit.job.problems import KeyProblem
from dryfit.trainer.notes import note
from dryfit.trainer.rows import IGNORED, Example, ExampleReader, read_rows
from dryfit.trainer.targets import call_target

# input_ids, the labels that they predict, attention_mask if any is padding, and whatever else a loader gives.
Batch = dict[str, Tensor]
_PER_TOKEN = {"input_ids": 0, "labels": IGNORED, "attention_mask": 0, "position_ids": 0, "token_type_ids": 0}


def micro_batches(job: Job, vocab_size: int, dp_index: int) -> Iterator[Batch]:
    """Micro-batches are dealt to the data-parallel ranks in turn, so every layout sees the same global batches."""
    sizes = job.topology
    wanted = range(dp_index, job.dry_run.steps * sizes.accumulation * sizes.dp, sizes.dp)
    if not (job.dataset.target or job.dataset.data_path):
        return (_finished(_synthetic(job, vocab_size, index), job) for index in wanted)
    batches = [_finished(batch, job) for batch in _real(job, vocab_size, wanted)]
    if sizes.pp > 1:
        _make_alike(batches, job)
    longest = max(batch["input_ids"].shape[1] for batch in batches)
    if longest < job.training.seq_len:
        note(
            f"This rank's batches have at most {longest:,} tokens a row. Later batches and other ranks may have up to "
            f"training.seq_len, {job.training.seq_len:,}, and need more memory: leave out the dataset to see that."
        )
    return iter(batches)


def _synthetic(job: Job, vocab_size: int, index: int) -> Batch:
    size, length = job.training.micro_batch_size, job.training.seq_len
    seeds = [zlib.crc32(f"{job.training.seed} {row}".encode()) for row in range(index * size, (index + 1) * size)]
    rows = [torch.randint(vocab_size, (length,), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    ids = torch.stack(rows)
    return {"input_ids": ids, "labels": ids}


def _real(job: Job, vocab_size: int, wanted: range) -> list[Batch]:
    size, reader = job.training.micro_batch_size, ExampleReader(job, vocab_size)
    source = _from_loader(job) if job.dataset.target else read_rows(str(job.dataset.data_path))
    first = next(source, None)
    if first is None:
        raise InputError(f"{job.dataset.target or job.dataset.data_path} has no rows. Give it at least one.")
    source = itertools.chain([first], source)
    is_batched = bool(job.dataset.target) and _is_batch(first[1])
    size = 1 if is_batched else size
    # Every rank checks all that the job reads, so that a bad row is found whichever ranks are simulated.
    rows = list(itertools.islice(source, wanted.stop * size))
    if is_batched:
        checked = [_as_batch(where, row, reader) for where, row in rows]
        return [checked[index % len(rows)] for index in wanted]
    for where, row in rows:
        reader.check(where, row)
    chosen = [[rows[(index * size + offset) % len(rows)] for offset in range(size)] for index in wanted]
    return [_collated([reader.read(where, row) for where, row in batch]) for batch in chosen]


def _from_loader(job: Job) -> Iterator[tuple[str, Any]]:
    loader = call_target("dataset", job.dataset, job.folder)
    if not isinstance(loader, Iterable):
        if not (hasattr(loader, "__getitem__") and hasattr(loader, "__len__")):
            raise KeyProblem("dataset._target_", f"returned {type(loader).__name__}, which cannot be iterated.")
        loader = map(loader.__getitem__, range(len(loader)))
    for index, item in enumerate(loader):
        if isinstance(item, tuple) and len(item) <= 2 and not isinstance(item[0], int):
            item = dict(zip(("input_ids", "labels"), item, strict=False))
        elif isinstance(item, list) and item and all(isinstance(part, Tensor) and part.ndim for part in item):
            item = dict(zip(("input_ids", "labels"), item, strict=False))
        yield f"item {index} of {job.dataset.target}", item if isinstance(item, (Mapping, str)) else {"input_ids": item}


def _is_batch(row: Any) -> bool:
    ids = row.get("input_ids") if isinstance(row, Mapping) else None
    return getattr(ids, "ndim", 0) == 2 or (isinstance(ids, list) and bool(ids) and isinstance(ids[0], list))


def _as_batch(where: str, given: Mapping[str, Any], reader: ExampleReader) -> Batch:
    per_token = {name: given[name] for name in _PER_TOKEN if name in given}
    rows = [dict(zip(per_token, values, strict=True)) for values in zip(*per_token.values(), strict=False)]
    others = {name: value for name, value in given.items() if name not in per_token and isinstance(value, Tensor)}
    return _collated([reader.read(where, row) for row in rows]) | others


def _collated(examples: list[Example]) -> Batch:
    """Padded on the right to the longest."""
    length = max(len(example["input_ids"]) for example in examples)
    return {
        name: torch.tensor([example[name] + [filler] * (length - len(example[name])) for example in examples])
        for name, filler in _PER_TOKEN.items()
        if all(name in example for example in examples)
    }


def _finished(batch: Batch, job: Job) -> Batch:
    """Shift the labels, and pad as far as the parallelism needs."""
    sizes, length = job.topology, batch["input_ids"].shape[1]
    unit = sizes.cp * (sizes.tp if job.accelerator.sequence_parallel else 1)
    # A pipeline's receive buffers have one shape.
    missing = job.training.seq_len - length if sizes.pp > 1 else -length % unit
    batch = batch | {"labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)}
    for name in set(batch) & set(_PER_TOKEN) if missing else ():
        batch[name] = torch.nn.functional.pad(batch[name], (0, missing), value=_PER_TOKEN[name])
    if "attention_mask" in batch and batch["attention_mask"].all():
        del batch["attention_mask"]
    return batch


def _make_alike(batches: list[Batch], job: Job) -> None:
    if any("attention_mask" in batch for batch in batches):
        for batch in batches:
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
    if sizes := {len(batch["input_ids"]) for batch in batches} - {job.training.micro_batch_size}:
        raise KeyProblem(
            "training.micro_batch_size",
            f"is {job.training.micro_batch_size}, but the loader gives a batch of {min(sizes)}. "
            "A pipeline needs them equal.",
        )
