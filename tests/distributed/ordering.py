"""Records the collectives that a rank issues, and compares the ranks'."""

import contextlib
from unittest import mock

from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from spotweld import _ranks


class Log(list):
    """The collectives of this rank, each as its kind and its size."""

    def wrap(self, model, group, name="bucket", **options):
        def reduce(state, bucket):
            self.append((name, bucket.buffer().numel()))
            return allreduce_hook(state, bucket)

        wrapped = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-3, **options)
        wrapped.register_comm_hook(group, reduce)
        return wrapped

    @contextlib.contextmanager
    def step(self):
        def logged(owner, name, kind, size):
            real = getattr(owner, name)
            return mock.patch.object(owner, name, lambda *args: self.append((kind, size(*args))) or real(*args))

        with (
            logged(_ranks, "_all_gather", "norm", lambda gathered, *_: gathered.numel()),
            logged(distributed, "batch_isend_irecv", "halo", lambda operations: operations[0].tensor.numel()),
            mock.patch.object(distributed, "new_group", side_effect=AssertionError("a group was made")),
        ):
            yield
        self.append(("end", 0))


def last_step(logs):
    """The kinds in the last step, by when DDP has sorted its buckets. Every rank must have the same log."""
    assert all(log == logs[0] for log in logs), logs
    return " ".join(kind for kind, _ in logs[0]).split("end")[-2].split()


def assert_buckets_come_last(logs, first):
    kinds = last_step(logs)
    assert kinds[: len(first)] == first and set(kinds[len(first) :]) == {"bucket"} and len(kinds) > len(first) + 1
