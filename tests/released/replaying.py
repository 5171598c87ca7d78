"""What a fixture's results are, for the release that writes them and for those that check them."""

import torch


def call(plan, inputs):
    moved = {name: x.to(plan.device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    return {name: y.cpu() for name, y in plan(**moved).items()}


def step(model, x):
    """The output, and in one vector all gradients and the buffers afterwards."""
    y = model(x := x.detach().requires_grad_())
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
    return y.detach(), torch.cat([tensor.flatten() for tensor in (*gradients, *model.buffers())])
