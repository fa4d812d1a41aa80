"""A transformer's memory and step time on paper. It decides what is worth simulating, and is never shown."""

from dataclasses import replace

from dryfit.job import Job
from dryfit.job.model_config import ModelShape
from dryfit.planner import cost
from dryfit.planner.space import Layout, Savings

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# Copies of the parameters that an optimizer keeps, and that its step needs besides.
_OPTIMIZER_COPIES = {"adamw": (2.0, 1.0), "muon": (1.15, 0.2), "sgd": (1.0, 0.0), "adafactor": (0.0, 0.2)}
_KERNELS_PER_LAYER = 150


def typical_shape(parameters: float) -> ModelShape:
    """A Llama-like model of that size, standing in for one whose config is unknown."""
    hidden = max(int((parameters * 128 / 12) ** (1 / 3)), 8)
    return ModelShape(layers=max(hidden // 128, 1), hidden=hidden, intermediate=hidden * 8 // 3, vocabulary=8 * hidden)


class Estimator:
    def __init__(self, job: Job, shape: ModelShape) -> None:
        assert job.model is not None
        self.job, self.device, self.model = job, job.device, job.model
        self.shape = shape = replace(shape, intermediate=shape.intermediate or 4 * shape.hidden)
        self.stored, self.half = _BYTES[job.model.dtype], _BYTES[job.fsdp_config.mix_precision.param_dtype]
        self.reduced = _BYTES[job.fsdp_config.mix_precision.reduce_dtype]
        self.trained = 0.005 if job.model.lora else 1.0
        self.state_copies, self.step_copies = _OPTIMIZER_COPIES[job.optimizer.name]
        self.queries = shape.heads * shape.head_dim or shape.hidden
        self.keys = shape.kv_heads * shape.head_dim or shape.hidden
        # Per layer, averaged over the dense and the sparse ones.
        sparse = max(1 - shape.dense_layers / shape.layers, 0) if shape.experts else 0
        self.routed = sparse * (shape.experts_per_token or 1)
        self.dense_width = (1 - sparse) * shape.intermediate
        self.dense = shape.hidden * (2 * self.queries + 2 * self.keys + 3 * self.dense_width)
        self.expert = 3 * shape.hidden * shape.expert_intermediate
        self.experts = sparse * shape.experts * self.expert
        self.embedding = shape.vocabulary * shape.hidden

    def _micro_batches(self, layout: Layout) -> int:
        dp = self.job.dry_run.virtual_world_size // (layout.tp * layout.cp * layout.pp)
        return self.job.training.global_batch_size // (dp * layout.micro_batch)

    def _tokens(self, layout: Layout) -> float:
        return layout.micro_batch * self.job.training.seq_len / layout.cp

    def _shard_bytes(self, layout: Layout) -> float:
        tables = 2 if layout.pp == 1 and not self.shape.tied else 1
        parameters = (self.dense + self.experts) * self.shape.layers / layout.pp + tables * self.embedding
        return parameters * self.stored / (layout.dp_shard * layout.tp)

    def _layer_parameters(self, layout: Layout) -> float:
        """One layer's parameters on a rank once they are gathered."""
        return self.dense / layout.tp + self.experts / layout.ep

    def _layer_activations(self, layout: Layout) -> tuple[float, float, float]:
        """Bytes that one layer saves for backward: its input, attention's, and the rest."""
        shape, tokens = self.shape, self._tokens(layout)
        between = tokens / (layout.tp if layout.sequence_parallel else 1)
        attention = tokens / layout.tp * self.half * (2 * self.queries + 2 * self.keys)
        if self.model.attention == "eager":
            attention += tokens / layout.tp * shape.heads * self.job.training.seq_len * (4 + self.half)
        norms = 2 * shape.hidden * (between * (4 + self.half) + tokens * self.half)
        routed = between * self.routed * (4 * shape.expert_intermediate + 2 * shape.hidden)
        mlp = self.half * (tokens / layout.tp * 4 * self.dense_width + routed)
        return between * shape.hidden * self.half, attention, norms + mlp

    def _kept(self, layout: Layout, savings: Savings) -> tuple[float, float, float]:
        """Bytes per layer that wait for backward on the device and on the host, and a whole layer's."""
        entry, attention, rest = self._layer_activations(layout)
        whole = attention + rest
        share = 0 if savings.checkpointing == "none" else 1 / savings.every
        kept = (1 - share) * whole + share * (entry + (0.25 * whole if savings.checkpointing == "selective" else 0))
        swapped = {"none": 0, "attention": (1 - share) * attention, "all": kept}[savings.activation_swap]
        return kept - swapped, swapped, whole

    def peak_bytes(self, layout: Layout, savings: Savings) -> float:
        """The most that is allocated on the fullest rank."""
        layers, count = self.shape.layers / layout.pp, self._micro_batches(layout)
        shard = 0 if savings.offload else self._shard_bytes(layout)
        gradients = shard * self.trained
        state = 0 if savings.optimizer_swap else gradients * self.state_copies
        resting = shard + state + (gradients if count > 1 else 0)
        kept, _, whole = self._kept(layout, savings)
        layer, table = self._layer_parameters(layout), self.embedding / layout.tp
        stay_gathered = layers if not savings.reshard or layout.pp > 1 else 1
        gathered = self.half * stay_gathered * layer
        logits = self._tokens(layout) * self.shape.vocabulary / (layout.tp if layout.loss_parallel else 1)
        at_loss = layers * kept + 12 * logits / savings.loss_chunks + self.half * table * (1 + self.trained)
        in_flight = count if self.job.accelerator.pp_schedule == "gpipe" else min(count, layout.pp)
        reducing = self.trained * (self.half + self.reduced) * layer
        in_backward = (in_flight if layout.pp > 1 else 1) * layers * kept + 1.5 * whole + reducing
        last_reduction = self.trained * (self.half + self.reduced) * table
        return max(
            resting + gathered + max(at_loss, in_backward),
            shard + state + gradients + gathered + max(last_reduction, 1.5 * whole + reducing),
            shard + state + gradients * (1 + (0 if savings.optimizer_swap else self.step_copies)),
        )

    def step_seconds(self, layout: Layout, savings: Savings) -> float:
        shape, device, sizes = self.shape, self.device, self.job.accelerator
        count, layers = self._micro_batches(layout), shape.layers / layout.pp
        tokens = self._tokens(layout) * count
        again = {"none": 0, "selective": 0.4, "full": 1}[savings.checkpointing] / savings.every
        passes = 2 + self.trained + again
        per_layer = 2 * (self.dense + self.routed * self.expert) + 2 * self.job.training.seq_len * self.queries
        flops = tokens / layout.tp * (passes * layers * per_layer + 6 * self.embedding)
        _, swapped, whole = self._kept(layout, savings)
        weights = layers * self._layer_parameters(layout) + 2 * self.embedding / layout.tp / layout.pp
        traffic = count * passes * (4 * layers * whole + 3 * weights * self.half)
        # Each chunk of the loss reads the head again and adds to its gradient.
        traffic += count * savings.loss_chunks * self.embedding / layout.tp * (3 * self.half + 12 * self.trained)
        kernels = count * layers * _KERNELS_PER_LAYER * passes / 3
        dtype = self.job.fsdp_config.mix_precision.param_dtype

        shard = self._shard_bytes(layout)
        state = shard * self.trained * self.state_copies
        moved = 2 * count * layers * swapped + (2 * state if savings.optimizer_swap else 0)
        moved += count * shard * (2 + self.trained) if savings.offload else 0
        return cost.StepCost(
            cost.compute_seconds(device, {dtype: flops}, traffic, kernels),
            self._data_parallel_seconds(layout, savings),
            self._exposed_seconds(layout, tokens * layers * (2 + again)),
            cost.host_seconds(device, moved, shard * self.trained * 2 + state if savings.offload else 0),
            cost.bubble(sizes.pp_schedule, layout.pp, sizes.pp_stages_per_rank, count),
        ).seconds

    def _data_parallel_seconds(self, layout: Layout, savings: Savings) -> float:
        layers, shard = self.shape.layers / layout.pp, layout.dp_shard
        rounds = self._micro_batches(layout) if layout.pp == 1 else 1
        gathers = 2 if savings.reshard and layout.pp == 1 else 1
        each = rounds * (gathers * self.half + self.trained * self.reduced)
        calls = rounds * (gathers + 1) * layers
        dense = (layers * self.dense + 2 * self.embedding / layout.pp) / layout.tp
        seconds = cost.ring_seconds(self.device, each * dense, shard, layout.tp, calls)
        if self.experts:
            group = shard * layout.tp // layout.ep
            seconds += cost.ring_seconds(self.device, each * layers * self.experts / layout.ep, group, layout.ep, calls)
        replicas = self.job.dry_run.virtual_world_size // (layout.pp * layout.tp * shard)
        gradients = self._shard_bytes(layout) / self.stored * self.reduced * self.trained
        return seconds + 2 * cost.ring_seconds(self.device, gradients, replicas, shard * layout.tp, layers)

    def _exposed_seconds(self, layout: Layout, token_passes: float) -> float:
        """``token_passes`` counts each token once for every pass through every layer."""
        row = token_passes * self.half
        calls = 4 * token_passes / self._tokens(layout)
        heads = row * (2 * self.queries + 2 * self.keys) / layout.tp
        routed = 2 * row * self.routed * self.shape.hidden / layout.tp
        return (
            cost.ring_seconds(self.device, 4 * row * self.shape.hidden, layout.tp, 1, calls)
            + cost.exchange_seconds(self.device, heads, layout.cp, layout.tp)
            + cost.exchange_seconds(self.device, routed, layout.ep, 1)
        )

    def layer_passes(self, layout: Layout) -> int:
        """How long the layout takes to simulate, in arbitrary units."""
        return self._micro_batches(layout) * (3 if layout.tp > 1 else 1)
