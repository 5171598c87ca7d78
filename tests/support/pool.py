"""Processes that form one world over gloo on loopback, and run a test's function as its ranks."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
from torch import distributed

from spotweld import _ranks

TIMEOUT = datetime.timedelta(seconds=120)


def make_group(size):
    _ranks.aligned_group(size)


def in_group(size, function, *args):
    return function(_ranks.aligned_group(size), *args)


def _serve(rank, size, gpu, store, pipe):
    if not gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", TIMEOUT, size, rank)
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((function(*args), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Pool:
    """Starts at its first use, and again after a failure, which may have left ranks waiting."""

    def __init__(self, size, gpu=False):
        self.size, self.gpu = size, gpu
        # Should an import touch CUDA in the fork server, its children could not.
        self._context = multiprocessing.get_context("spawn" if gpu else "forkserver")
        self._processes, self._pipes = [], []

    def run(self, function, *args, ranks=None, dying=()):
        """Calls `function(*args)` on the first `ranks` ranks, and gives the results of those that are not `dying`."""
        if not self._processes:
            self._start()
        try:
            return self._collect(function, args, self._pipes[:ranks], dying)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self):
        # Imported once, before the fork. DDP needs Dynamo.
        self._context.set_forkserver_preload(
            ["pytest", "torch._dynamo", "torchvision", "spotweld.apex.contrib.bottleneck"]
        )
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = self._context.Pipe()
            arguments = rank, self.size, self.gpu, f"{self._folder.name}/store", theirs
            self._processes.append(self._context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _collect(self, function, args, pipes, dying):
        for pipe in pipes:
            pipe.send((function, args))
        pending, results = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in dying}, {}
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while pending:
            ready = wait(pending, deadline - time.monotonic())
            assert ready, f"ranks {list(pending.values())} did not answer"
            for pipe in ready:
                rank = pending.pop(pipe)
                results[rank], failure = pipe.recv()
                assert failure is None, f"rank {rank} failed:\n{failure}"
        return [results[rank] for rank in sorted(results)]
