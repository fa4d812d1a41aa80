"""A few real processes on gloo, forked once, that run one function after another."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

PATIENCE = 300


class Workers:
    def __init__(self, patience=PATIENCE):
        self._patience = patience
        self._processes, self._pipes = [], []

    def run(self, size, function, *arguments):
        """Each rank's result. An error in one rank is raised here, with its traceback as a note."""
        self._start(size)
        with tempfile.TemporaryDirectory() as folder:
            pending = self._pipes[:size]
            for rank, pipe in enumerate(pending):
                pipe.send((folder, rank, size, function, arguments))
            results = {}
            while len(results) < size:
                ready = wait([pipe for pipe in pending if pipe not in results], self._patience)
                failed, result = ready[0].recv() if ready else (True, TimeoutError("The ranks wait for each other."))
                if failed:
                    self.close()
                    raise result
                results[ready[0]] = result
        return [results[pipe] for pipe in pending]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self, size):
        context = multiprocessing.get_context("fork")
        while len(self._processes) < size:
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs,), daemon=True))
            self._processes[-1].start()
            theirs.close()


def _serve(pipe):
    gc.freeze()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    while True:
        folder, rank, size, function, arguments = pipe.recv()
        try:
            store = dist.FileStore(f"{folder}/store", size)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=PATIENCE)
            )
            result = function(*arguments)
            dist.barrier()
            dist.destroy_process_group()
            del store
            # A group's threads poll for as long as anything refers to it, as DTensor's caches do.
            _clear_sharding_prop_cache()
            gc.collect()
            pipe.send((False, result))
        except BaseException as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            pipe.send((True, error))
