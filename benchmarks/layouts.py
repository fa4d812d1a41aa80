"""Trains transformers' causal LMs, shrunk, under each parallelism on two gloo processes, against one process.

    python benchmarks/layouts.py [ARCHITECTURE...] [--layouts pp,cp]

A layout gives the same loss and gradients, is refused with a message, or fails. "wrong" must never appear.
"""

import argparse
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from models_step import shrunk_config
from trainer.single_process import matches_single_process
from trainer.workers import Workers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dryfit.errors import InputError
from dryfit.job import load_job

TENSOR = {"accelerator.tp_size": 2}
LAYOUTS = {
    "one": {"dry_run.virtual_world_size": 1},
    "fsdp": {"activation_checkpoint.mode": "full", "model.loss_chunks": 2},
    "tp": TENSOR,
    "sp": TENSOR | {"accelerator.sequence_parallel": True, "accelerator.loss_parallel": True},
    "cp": {"accelerator.cp_size": 2},
    "ep": {"accelerator.ep_size": 2},
    "pp": {"accelerator.pp_size": 2},
}


def without_dropout(model):
    model.eval()


def outcome(workers, config_path, layout):
    base = {
        "model": {"config_path": str(config_path)},
        "training": {"seq_len": 16, "global_batch_size": 2},
        "optimizer": {"name": "sgd", "lr": 1.0},
        "fsdp_config": {"mix_precision": {"param_dtype": "float32"}},
        "dry_run": {"target_device": "cpu", "steps": 1, "virtual_world_size": 2},
    }
    try:
        job = load_job(base, LAYOUTS[layout])
        return workers.run(job.topology.world_size, compare, job)[0]
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        text = f"{type(error).__name__}: {' '.join(str(error).split())}"
        return "wrong" if " is off by " in text or "Scalars are not close" in text else "fails", text


def compare(job):
    try:
        matches_single_process(job, tolerance=5e-3, change=without_dropout)
    except InputError as error:
        return "refused", str(error)
    return "same", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--layouts", default=",".join(LAYOUTS))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    workers, totals = Workers(patience=120), {layout: Counter() for layout in options.layouts.split(",")}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.architectures:
            path = Path(folder, f"{name}.json")
            try:
                path.write_text(json.dumps(shrunk_config(AutoConfig.for_model(name)).to_dict()))
            except Exception as error:
                print(f"{name}: skipped, as it cannot be shrunk ({type(error).__name__})", flush=True)
                continue
            for layout, counts in totals.items():
                verdict, reason = outcome(workers, path, layout)
                counts[verdict] += 1
                print(f"{name} {layout}: {verdict} {reason[:200]}", flush=True)
                if layout == "one" and verdict != "same":
                    break
    workers.close()
    for layout, counts in totals.items():
        print(f"{layout:5}", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
