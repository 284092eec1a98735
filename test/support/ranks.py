"""A pool of processes that run a test's function as the ranks of a gloo world."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

from remelt.pipelines import compiler

PATIENCE = 300  # seconds, for a whole function
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "remelt.frontend.compilation", "pytest"]


def _serve(pipe):
    torch.set_num_threads(1)
    compiler.VERIFY = True
    while job := pipe.recv():
        function, args, rank, size, folder, timeout = job
        os.environ["REMELT_CACHE_DIR"] = f"{folder}/cache{rank}"
        torch._dynamo.reset()
        torch.manual_seed(0)
        try:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{folder}/store",
                rank=rank,
                world_size=size,
                timeout=datetime.timedelta(seconds=timeout),
            )
            pipe.send((function(*args), None))
            pipe.recv()  # until all are done, a peer may still need this rank's sockets
            dist.destroy_process_group()
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    """A process's first compile takes seconds, so they are kept until something fails."""

    def __init__(self):
        self.workers = []

    def run(self, size, function, *args, timeout=PATIENCE, dying=()):
        """What `function(*args)` returns on each rank; None for those that are to die in it."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        while len(self.workers) < size:
            ours, theirs = context.Pipe()
            self.workers.append((context.Process(target=_serve, args=(theirs,), daemon=True), ours))
            self.workers[-1][0].start()
            theirs.close()
        pipes, results, failure = [pipe for _, pipe in self.workers[:size]], {}, None
        try:
            with tempfile.TemporaryDirectory() as folder:
                for rank, pipe in enumerate(pipes):
                    pipe.send((function, args, rank, size, folder, timeout))
                while waiting := [p for i, p in enumerate(pipes) if i not in (*results, *dying)]:
                    ready = multiprocessing.connection.wait(waiting, PATIENCE)
                    assert ready, "a rank hangs"
                    rank = pipes.index(ready[0])
                    results[rank], failure = ready[0].recv()
                    assert failure is None, f"on rank {rank}:\n{failure}"
                for pipe in pipes if not dying else ():
                    pipe.send("done")
        finally:
            if dying or len(results) < size or failure:
                self.close()
        return [results.get(rank) for rank in range(size)]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
