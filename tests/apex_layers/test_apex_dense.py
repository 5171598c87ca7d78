"""`mlp` and `fused_dense`."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from spotweld.apex import fused_dense
from spotweld.apex.fused_dense import FusedDense, FusedDenseGeluDense
from spotweld.apex.mlp import MLP, MlpFunction, mlp_function
from support.modules import Call, Precision, assert_matches, precisions

ACTIVATIONS = {"none": nn.Identity(), "relu": nn.ReLU(), "sigmoid": nn.Sigmoid()}


def plain_mlp(activation):
    def forward(state, x):
        for i in range(sum(name.startswith("weight") for name in state)):
            x = ACTIVATIONS[activation](x @ state[f"weight_{i}"].T + state.get(f"bias_{i}", 0))
        return x

    return forward


def plain_gelu(x, weight1, bias1, weight2, bias2):
    return functional.gelu(x @ weight1.T + bias1, approximate="tanh") @ weight2.T + bias2


def shapes(layer):
    return [(name, tuple(tensor.shape)) for name, tensor in layer.state_dict().items()]


@precisions
@pytest.mark.parametrize(("bias", "activation"), [(True, "relu"), (False, "sigmoid"), (True, "none")])
def test_mlp(precision, bias, activation):
    layer, x = MLP([48, 128, 64, 8], bias, activation), torch.rand(200, 48) * 2 - 1
    assert_matches(layer, plain_mlp(activation), [x], precision, hidden_relus=activation == "relu")


def test_mlp_with_one_output_under_autocast(device):
    layer, x = MLP([32, 64, 1], activation="sigmoid"), torch.randn(32, 100).T
    y = assert_matches(layer, plain_mlp("sigmoid"), [x], Precision(device, torch.float16), autocast=True)
    assert y.dtype == torch.float16


def test_mlp_has_apexs_state_and_initial_values():
    layer = MLP([5, 7, 3])
    torch.manual_seed(0)
    state = {"weight_0": torch.randn(7, 5) * (2 / 12) ** 0.5, "weight_1": torch.randn(3, 7) * (2 / 10) ** 0.5}
    state |= {"bias_0": torch.randn(7) * (1 / 7) ** 0.5, "bias_1": torch.randn(3) * (1 / 3) ** 0.5}
    assert list(layer.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    torch.testing.assert_close(dict(layer.state_dict()), state)
    layer.load_state_dict(state, assign=True)
    assert layer.weights[1] is layer.weight_1 and layer.biases[0] is layer.bias_0
    assert (layer.num_layers, layer.mlp_sizes, layer.bias, layer.activation) == (2, [5, 7, 3], 1, 1)
    assert repr(layer) == "MLP(MLP sizes: [5, 7, 3], Bias=1, activation=1)"
    assert shapes(MLP([5, 7], bias=False)) == [("weight_0", (7, 5))] and MLP([5, 7], bias=False).biases == []


def test_mlp_function():
    inputs = [torch.randn(shape) for shape in [(2, 4, 5), (7, 5), (3, 7), (7,), (3,)]]

    def reference(_, x, *parameters):
        names = ["weight_0", "weight_1", "bias_0", "bias_1"]
        return plain_mlp("sigmoid")(dict(zip(names, parameters, strict=False)), x)

    assert_matches(Call(lambda *args: mlp_function(1, 2, *args)), reference, inputs)
    assert_matches(Call(lambda *args: MlpFunction.apply(0, 2, *args)), reference, inputs[:3])


def test_misuse_of_mlp():
    x, weight = torch.randn(2, 5), torch.randn(7, 5)
    with pytest.raises(TypeError, match="got 'gelu'"):
        MLP([5, 7], activation="gelu")
    with pytest.raises(TypeError, match=r"activation must be 0 .* got 3"):
        mlp_function(0, 3, x, weight)
    with pytest.raises(TypeError, match="as many biases, got 2 tensors"):
        mlp_function(1, 1, x, weight)
    with pytest.raises(RuntimeError, match="2x5 and 7x5"):
        mlp_function(0, 1, x, weight.T)


@precisions
@pytest.mark.parametrize("bias", [True, False])
def test_fused_dense(precision, bias, any_speed):
    layer, x = FusedDense(64, 96, bias), torch.randn(3, 50, 64)
    assert_matches(layer, lambda state, x: x @ state["weight"].T + state.get("bias", 0), [x], precision)


@precisions
def test_fused_dense_gelu_dense(precision):
    layer, x = FusedDenseGeluDense(64, 128, 32), torch.randn(150, 64)
    assert_matches(layer, lambda state, x: plain_gelu(x, **state), [x], precision)


def test_fused_dense_has_apexs_state():
    assert shapes(FusedDense(5, 7)) == [("weight", (7, 5)), ("bias", (7,))]
    assert FusedDense(5, 7, bias=False).bias is None
    layer = FusedDenseGeluDense(5, 7, 3)
    assert shapes(layer) == [("weight1", (7, 5)), ("bias1", (7,)), ("weight2", (3, 7)), ("bias2", (3,))]
    layer.load_state_dict({name: torch.ones(shape) for name, shape in shapes(layer)})
    assert (layer.in_features, layer.intermediate_features, layer.out_features) == (5, 7, 3)
    with pytest.raises(AssertionError, match="bias must be True"):
        FusedDenseGeluDense(5, 7, 3, bias=False)


@pytest.mark.parametrize(
    ("function", "count", "reference"),
    [
        (fused_dense.FusedDenseFunc.apply, 3, functional.linear),
        (fused_dense.DenseNoBiasFunc.apply, 2, functional.linear),
        (fused_dense.FusedDenseGeluDenseFunc.apply, 5, plain_gelu),
    ],
    ids=["bias", "no bias", "gelu"],
)
def test_fused_dense_functions(function, count, reference):
    inputs = [torch.randn(shape) for shape in [(4, 5), (7, 5), (7,), (3, 7), (3,)]]
    assert_matches(Call(function), lambda _, *args: reference(*args), inputs[:count])
