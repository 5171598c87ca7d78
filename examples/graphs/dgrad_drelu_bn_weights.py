"""Backward through a convolution and a ReLU, with all that the norm before them needs: its dx is a*g + b*x + c."""

from _demo import run

import spotweld


def build(n: int = 2, c: int = 8, size: int = 56, k: int = 16) -> spotweld.Graph:
    g = spotweld.Graph()
    dy = g.input("dy", (n, k, size, size), "float16")
    w = g.input("w", (k, c, 3, 3), "float16")
    x = g.input("x", (n, c, size, size), "float16")
    mean, inverse_std, gain, bias = (
        g.input(name, (1, c, 1, 1), "float32") for name in ("mean", "inverse_std", "gain", "bias")
    )
    normal = (x - mean) * inverse_std
    gated = g.relu_backward(g.dgrad(dy, w, x.shape, padding=1), normal * gain + bias)
    dgain, dbias = g.sum(gated * normal, (0, 2, 3)), g.sum(gated, (0, 2, 3))
    a, count = gain * inverse_std, n * size * size
    b = -a * inverse_std * dgain / count
    g.output("g", gated, "float16")
    for name, value in {"dgain": dgain, "dbias": dbias, "a": a, "b": b, "c": -a * dbias / count - b * mean}.items():
        g.output(name, value)
    return g


if __name__ == "__main__":
    run(build())
