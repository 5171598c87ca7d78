"""A convolution, passed where a second tensor is positive."""

from _demo import run

import spotweld


def build(n: int = 4, c: int = 24, height: int = 48, width: int = 64, k: int = 32) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, height, width), "float16")
    w = g.input("w", (k, c, 3, 3), "float16")
    gate = g.input("gate", (n, k, height, width), "float16")
    g.output("y", g.relu_backward(g.conv(x, w, padding=1), gate))
    return g


if __name__ == "__main__":
    run(build())
