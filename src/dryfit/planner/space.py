"""The settings that the planner varies, and the values that it considers for each."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from itertools import product
from typing import Any, NamedTuple, TypeVar

from dryfit.job import Job
from dryfit.job.model_config import ModelShape
from dryfit.job.problems import divisors

Value = TypeVar("Value")

EXPANDABLE = "expandable_segments:True"
_LARGEST_PIPELINE = 16
_LOGITS_PER_CHUNK = 2**27  # half a GiB in float32


class Layout(NamedTuple):
    """How the work is spread over the ranks."""

    tp: int
    cp: int
    pp: int
    ep: int
    dp_shard: int
    micro_batch: int
    sequence_parallel: bool
    loss_parallel: bool


class Savings(NamedTuple):
    """What a rank gives up to save memory."""

    checkpointing: str
    every: int
    loss_chunks: int
    reshard: bool
    offload: bool
    optimizer_swap: bool
    activation_swap: str
    alloc_conf: str


KEYS = {
    "tp": "accelerator.tp_size",
    "cp": "accelerator.cp_size",
    "pp": "accelerator.pp_size",
    "ep": "accelerator.ep_size",
    "dp_shard": "fsdp_config.dp_shard_size",
    "micro_batch": "training.micro_batch_size",
    "sequence_parallel": "accelerator.sequence_parallel",
    "loss_parallel": "accelerator.loss_parallel",
    "checkpointing": "activation_checkpoint.mode",
    "every": "activation_checkpoint.every",
    "loss_chunks": "model.loss_chunks",
    "reshard": "fsdp_config.reshard_after_forward",
    "offload": "fsdp_config.enable_offload",
    "optimizer_swap": "optimizer.swap",
    "activation_swap": "activation_swap",
    "alloc_conf": "dry_run.alloc_conf",
}
# Left to their defaults, these would move with the keys above.
KEPT_AS_GIVEN = ("training.global_batch_size", "dry_run.virtual_world_size")


def value_in(job: Job, key: str) -> Any:
    return reduce(getattr, key.split("."), job)


class Space:
    def __init__(self, job: Job, shape: ModelShape, pinned: Collection[str]) -> None:
        self.job, self.shape = job, shape
        self.pinned = {name for name, key in KEYS.items() if key in pinned}
        if job.accelerator.pp_layers is not None:
            self.pinned.add("pp")
        self.given_layout = Layout(*(value_in(job, KEYS[name]) for name in Layout._fields))
        self.given_savings = Savings(*(value_in(job, KEYS[name]) for name in Savings._fields))
        self._given = self.given_layout._asdict() | self.given_savings._asdict()

    def _choices(self, name: str, values: Iterable[Value]) -> list[Value]:
        """The job's own value first, then the others unless it is pinned."""
        return list(dict.fromkeys([self._given[name], *(() if name in self.pinned else values)]))

    def _preferring(self, name: str, value: Value) -> Value:
        return self._given[name] if name in self.pinned else value

    def layouts(self) -> Iterator[Layout]:
        job, shape, node = self.job, self.shape, self.job.device.devices_per_node
        world = job.dry_run.virtual_world_size
        heads = math.gcd(shape.heads, shape.kv_heads, world)
        tps = self._choices("tp", (size for size in divisors(heads) if size <= node))
        cps = self._choices("cp", divisors(math.gcd(shape.heads, world, job.training.seq_len)))
        pps = self._choices("pp", (size for size in divisors(world) if size <= _LARGEST_PIPELINE))
        for tp, cp, pp in product(tps, cps, pps):
            dp, spare = divmod(world, tp * cp * pp)
            if spare or job.training.global_batch_size % dp or pp > (shape.layers or pp):
                continue
            each = job.training.global_batch_size // dp
            micro_batches = self._choices("micro_batch", _spread(divisors(each)))
            shards = self._choices("dp_shard", (dp * cp, dp * cp // node, node // tp, 1))
            experts = self._choices("ep", divisors(shape.experts or self.given_layout.ep))
            for shard, ep, micro_batch in product(shards, experts, micro_batches):
                if shard and not ((dp * cp) % shard or (shard * tp) % ep or each % micro_batch):
                    yield Layout(tp, cp, pp, ep, shard, micro_batch, *self._tensor_options(tp, cp))
        yield self.given_layout

    def _tensor_options(self, tp: int, cp: int) -> tuple[bool, bool]:
        """Both save memory for no more communication, so they are on wherever they can be."""
        sequence = tp > 1 and self.job.training.seq_len % (tp * cp) == 0
        return self._preferring("sequence_parallel", sequence), self._preferring("loss_parallel", tp > 1)

    def savings(self, layout: Layout) -> Iterator[Savings]:
        given = self.given_savings
        modes = self._choices("checkpointing", ("none", "selective", "full"))
        checkpointing = [
            (mode, every)
            for mode in modes
            for every in self._choices("every", (1, 2) if mode == "full" else (1,) if mode == "selective" else ())
        ]
        state = [
            (offload, swap)
            for offload in self._choices("offload", (False, True))
            for swap in self._choices("optimizer_swap", (False, True))
            if not (offload and swap)
        ]
        for (mode, every), chunks, reshard, (offload, swap), activations, conf in product(
            checkpointing,
            self._choices("loss_chunks", [max(self._useful_chunks(layout), given.loss_chunks)]),
            self._choices("reshard", [True]),
            state,
            self._choices("activation_swap", ("none", "attention", "all")),
            self._choices("alloc_conf", [_expandable(given.alloc_conf)]),
        ):
            yield Savings(mode, every, chunks, reshard, offload, swap, activations, conf)

    def _useful_chunks(self, layout: Layout) -> int:
        length = self.job.training.seq_len // (layout.cp * layout.tp)
        logits = layout.micro_batch * self.job.training.seq_len // layout.cp * (self.shape.vocabulary or 2**17)
        wanted = max(logits / (layout.tp if layout.loss_parallel else 1) / _LOGITS_PER_CHUNK, 1)
        return max(min(2 ** math.ceil(math.log2(wanted)), 64, length), 1)

    def leanest(self, layout: Layout) -> Savings:
        """The savings under which this layout needs the least device memory."""
        offload = self._preferring("offload", not self._preferring("optimizer_swap", False))
        return Savings(
            self._preferring("checkpointing", "full"),
            self._preferring("every", 1),
            max(self._choices("loss_chunks", [self._useful_chunks(layout)])),
            self._preferring("reshard", True),
            offload,
            self._preferring("optimizer_swap", not offload),
            self._preferring("activation_swap", "all"),
            self._preferring("alloc_conf", _expandable(self.given_savings.alloc_conf)),
        )

    def typical_savings(self, layout: Layout) -> Iterator[Savings]:
        """A few steps from the mildest savings to the leanest."""
        leanest = self.leanest(layout)
        on_device = leanest._replace(
            offload=self._preferring("offload", False),
            optimizer_swap=self._preferring("optimizer_swap", False),
            activation_swap=self._preferring("activation_swap", "none"),
        )
        for mode in ("none", "selective", "full"):
            yield on_device._replace(checkpointing=self._preferring("checkpointing", mode))
        yield on_device._replace(optimizer_swap=self._preferring("optimizer_swap", not on_device.offload))
        yield leanest

    def changes(self, layout: Layout, savings: Savings) -> dict[str, Any]:
        """The keys in which a candidate differs from the job."""
        values = layout._asdict() | savings._asdict()
        return {KEYS[name]: value for name, value in values.items() if value != self._given[name]}


def _spread(sizes: list[int]) -> list[int]:
    """The powers of two and the largest: neighbours in between cost about the same."""
    return [size for size in sizes if size.bit_count() == 1 or size == sizes[-1]]


def _expandable(conf: str) -> str:
    if "backend" in conf:
        return conf
    others = [part for part in conf.replace(" ", "").split(",") if part and "expandable_segments" not in part]
    return conf if EXPANDABLE in conf.replace(" ", "") else ",".join([*others, EXPANDABLE])
