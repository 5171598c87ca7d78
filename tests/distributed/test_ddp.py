"""A fused model under DistributedDataParallel. A test's ranks run the function above it."""

import copy
import functools

import pytest
import torch
from splitting import EXACT, Residual, Shared, alike, disturb, randn, share
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld._fuse.node import FusedNode

pytestmark = pytest.mark.xdist_group("ranks")

BLOCK_MEGABYTES = 8 * (11 * 4 * 4 + 6 * 4) / 2**20


def network(make_norm=nn.BatchNorm2d, depth=2):
    return nn.Sequential(*[Residual(4, make_norm) for _ in range(depth)])


def wrap(model, group, blocks=1):
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=blocks * BLOCK_MEGABYTES)


def train(model, batches, scale=1):
    for x in batches:
        model.zero_grad()
        (scale * model(x).sin().sum()).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad


def like_unfused(group, size):
    plain = disturb(network().double())
    fused = spotweld.fuse(copy.deepcopy(plain))
    batches = [share(randn(2 * size, 4, 3, 3), [2] * size, group) for _ in range(3)]
    for model in (plain, fused):
        train(wrap(model, group), batches)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **EXACT)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_training_matches_unfused_ddp(among, size):
    among(size, like_unfused, size)


def like_one_process(group, sizes):
    model, reference = alike(network(functools.partial(Shared, group=group)), network())
    batches = [randn(sum(sizes), 4, 3, 3) for _ in range(3)]
    train(reference, batches)
    train(wrap(spotweld.fuse(model), group, blocks=0.3), [share(x, sizes, group) for x in batches], len(sizes))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **EXACT)


def test_shared_norms_with_an_empty_rank_match_one_process(among):
    among(8, like_one_process, (2, 0, 1, 0, 0, 3, 0, 0))


def test_shared_norms_in_a_part_of_the_world(among):
    among(2, like_one_process, (1, 3))


def events(group):
    model, x, log = spotweld.fuse(network(depth=6).double()), randn(2, 4, 3, 3), []
    model(x)
    wrapped = wrap(model, group, blocks=2)
    wrapped.register_comm_hook(group, lambda state, bucket: log.append("reduce") or allreduce_hook(state, bucket))
    train(wrapped, [x, x])  # By then DDP has sorted its buckets.
    real = FusedNode.differentiate

    def logged(*args):
        gradients = real(*args)
        log.append(len(gradients))
        return gradients

    log.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedNode, "differentiate", logged)
        train(wrapped, [x])
        train(model, [x])
    return log


def test_buckets_are_reduced_between_plans_that_end_at_block_borders(among):
    # Two blocks have 18 parameters, and a plan that is not the first also gives its input's gradient.
    assert among(2, events)[0] == [19, "reduce", 19, "reduce", 18, "reduce", 54]


def compiled(group):
    plain = disturb(network(depth=4).double())
    fused, x, log = spotweld.fuse(copy.deepcopy(plain)), share(randn(4, 4, 3, 3), (2, 2), group), []
    wrapped = wrap(fused, group, blocks=2)
    wrapped.register_comm_hook(group, lambda state, bucket: log.append("reduce") or allreduce_hook(state, bucket))
    torch.compiler.reset()
    wrapped, real = torch.compile(wrapped, backend="aot_eager"), FusedNode.differentiate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1)  # Dynamo wants it to be the smallest.
        train(wrapped, [x, x])
        log.clear()
        patch.setattr(FusedNode, "differentiate", lambda *args: log.append("plan") or real(*args))
        train(wrapped, [x])
    train(wrap(plain, group), [x, x, x])
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **EXACT)
    return log


def test_buckets_are_reduced_between_plans_under_compile(among):
    assert among(2, compiled)[0] == ["plan", "reduce", "plan", "reduce"]


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = network()

    def forward(self, x):
        return checkpoint(self.blocks, x, use_reentrant=False)


def checkpointed(group):
    plain = Checkpointed().double()
    fused, x = spotweld.fuse(copy.deepcopy(plain)), share(randn(4, 4, 3, 3), (2, 2), group)
    for model in (plain, fused):
        train(wrap(model, group), [x])
    torch.testing.assert_close(list(fused.parameters()), list(plain.parameters()), **EXACT)


def test_a_checkpoint_recomputes_the_same_plans(among):
    among(2, checkpointed)
