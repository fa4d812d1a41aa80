"""Random and hand-made sequences of memory requests, for the tests of the allocator, the trace and the reports."""

from contextlib import suppress

from hypothesis import strategies as st

from dryfit.trace import OutOfMemory, Recorder, Tag, write_snapshot

MIB, GIB = 1 << 20, 1 << 30
TAG = Tag("aten.empty", (1,), "uint8", "", "other", (("/home/me/train.py", 7, "main"),))

SETTINGS = st.sampled_from(
    [
        "",
        "expandable_segments:True",
        "expandable_segments:True,roundup_power2_divisions:4",
        "max_split_size_mb:24",
        "large_segment_size_mb:32,roundup_power2_divisions:[2:2,>:8]",
        "garbage_collection_threshold:0.4,per_process_memory_fraction:0.9",
    ]
)
CAPACITIES = st.sampled_from([None, 120 * MIB, 300 * MIB])
_SIZES = st.sampled_from(
    [1, 513, 300_000, MIB, MIB + 1, 3 * MIB, 9 * MIB + 7, 11 * MIB, 19 * MIB + 1, 30 * MIB, 47 * MIB]
)
_ACTIONS = st.sampled_from(["allocate"] * 8 + ["free"] * 5 + ["share", "share", "complete", "empty_cache", "host"])
SCRIPTS = st.lists(st.tuples(_ACTIONS, _SIZES, st.integers(0, 59)), min_size=15, max_size=60)


def perform(script, recorder):
    """Returns the allocations that are still alive."""
    alive = []
    for action, nbytes, choice in script:
        if action == "allocate":
            with suppress(OutOfMemory):
                alive.append(recorder.allocate(nbytes, choice % 3 // 2, TAG, "other"))
        elif action == "free" and alive:
            recorder.free(alive.pop(choice % len(alive)))
        elif action == "share" and alive:
            recorder.record_stream(alive[choice % len(alive)], choice // 20)
        elif action == "complete":
            recorder.complete(choice % 3)
        elif action == "empty_cache":
            recorder.empty_cache()
        elif action == "host":
            recorder.mark(choice, "forward")
            recorder.free_host(recorder.allocate_host(nbytes, choice % 2 == 0, TAG, "input"))
    return alive


def as_from_a_gpu(snapshot, skip=0, stacks=True):
    """Only what PyTorch itself records, without the first `skip` events."""

    def keep(row, *keys):
        return {**{key: row[key] for key in keys if key in row}, "frames": row["frames"] if stacks else []}

    segments = [
        {
            **segment,
            "blocks": [keep(block, "address", "size", "requested_size", "state") for block in segment["blocks"]],
        }
        for segment in snapshot["segments"]
    ]
    events = [keep(row, "action", "addr", "size", "stream", "device_free") for row in snapshot["device_traces"][0]]
    return {
        "segments": segments,
        "device_traces": [events[skip:]],
        "allocator_settings": snapshot["allocator_settings"],
    }


def training_snapshot(rank=0, world_size=1, activation=40 * MIB, memory=GIB, leak=0, name="model", steps=3):
    """Four layers. At the peak: 80 MiB of parameters, 160 of optimizer state, four activations and 100 of logits."""
    overhead = 100 * MIB
    recorder = Recorder("", memory - overhead, device_bytes=memory)

    def tensor(nbytes, op, module, phase, role, line):
        frames = (("/env/site-packages/torch/nn/linear.py", 9, "forward"), (f"/home/me/{name}.py", line, "forward"))
        return recorder.allocate(nbytes, 0, Tag(op, (nbytes // 4096, 1024), "float32", module, phase, frames), role)

    layers = [f"{name}.layers.{index}.mlp" for index in range(4)]
    recorder.mark(0, "setup")
    recorder.allocate_host(3 * MIB, True, TAG, "input")
    for layer in layers:
        tensor(20 * MIB, "aten.empty", layer, "setup", "parameter", 10)
    for step in range(steps):
        recorder.mark(step, "forward")
        saved = [tensor(activation, "aten.mm", layer, "forward", "activation", 20) for layer in layers]
        recorder.free(tensor(100 * MIB, "aten.mm", "lm_head", "forward", "temporary", 30))
        tensor(leak, "aten.mean", "", "forward", "activation", 35)
        recorder.mark(step, "backward")
        gradients = []
        for layer in reversed(layers):
            gradients.append(tensor(20 * MIB, "aten.mm", layer, "backward", "gradient", 40))
            recorder.free(saved.pop())
        recorder.mark(step, "optimizer")
        for layer in layers * 2 if step == 0 else ():
            tensor(20 * MIB, "aten.zeros_like", layer, "optimizer", "optimizer", 50)
        recorder.free(tensor(1024, "aten.sqrt", "", "optimizer", "temporary", 50))
        recorder.mark(step + 1, "other")
        for gradient in gradients:
            recorder.free(gradient)
        recorder.assume(f"{name}.py:33", "an unknown float was read as 1.0")
    metadata = {
        "job": {"script": f"/home/me/{name}.py"},
        "rank": rank,
        "world_size": world_size,
        "device": {"name": "small-gpu", "kind": "cuda", "memory_bytes": memory},
        "source": "dry_run",
        "launch_id": "one",
        "held_back": [{"what": "write", "path": "checkpoint.pt", "count": 1}],
    }
    summary = {"overhead_bytes": overhead, "overhead_source": "a round number", "steps": steps, "ended": "steps"}
    return recorder.snapshot(metadata, summary)


def save_run(folder, *snapshots):
    for snapshot in snapshots:
        write_snapshot(folder / f"rank_{snapshot['metadata']['rank']}" / "memory.pickle", snapshot)
    return folder
