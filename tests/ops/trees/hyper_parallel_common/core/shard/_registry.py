from importlib import import_module
from pathlib import Path

import yaml

from ..dtensor import DTensor

INSTANCES = {}


def load_entries():
    entries = {}
    for file in (Path(__file__).parent / "ops" / "yaml").glob("*.yaml"):
        rows = yaml.safe_load(file.read_text())
        default = rows.pop("__default__", {})
        entries |= {key: default | row for key, row in rows.items()}
    for key, entry in entries.items():
        module = import_module(f"hyper_parallel.core.shard.ops.{entry['distributed_op_file']}")
        getattr(module, entry["distributed_op_class"])(key)
    return entries


def local(value):
    if isinstance(value, list | tuple):
        return type(value)(map(local, value))
    return value.to_local() if isinstance(value, DTensor) else value


def wrap(result, layouts):
    if isinstance(result, list | tuple):
        return tuple(wrap(item, layout) for item, layout in zip(result, layouts, strict=True))
    return DTensor.from_local(result, layouts.mesh, layouts.placements)
