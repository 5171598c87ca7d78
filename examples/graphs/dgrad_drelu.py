"""A convolution's data gradient, passed through the ReLU before it. A scale or a skip gradient may come between."""

from _demo import run

import spotweld


def build(
    n: int = 4, c: int = 32, size: int = 32, k: int = 32, scale: bool = False, add: bool = False
) -> spotweld.Graph:
    g = spotweld.Graph()
    dy = g.input("dy", (n, k, size - 2, size - 2), "float16")
    w = g.input("w", (k, c, 3, 3), "float16")
    gate = g.input("gate", (n, c, size, size), "float16")
    dx = g.dgrad(dy, w, gate.shape)
    if scale:
        dx *= g.input("s", (1, c, 1, 1), "float32")
    if add:
        dx += g.input("z", gate.shape, "float16")
    g.output("dx", g.relu_backward(dx, gate), "float16")
    return g


if __name__ == "__main__":
    run(build())
