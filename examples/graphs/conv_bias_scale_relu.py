"""A convolution, a bias and then a scale per channel, and a ReLU."""

from _demo import run

import spotweld


def build(n: int = 1, c: int = 16, size: int = 512, k: int = 64) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float16")
    w = g.input("w", (k, c, 3, 3), "float16")
    s, b = (g.input(name, (1, k, 1, 1), "float32") for name in ("s", "b"))
    g.output("y", g.relu((g.conv(x, w, padding=1) + b) * s), "float16")
    return g


if __name__ == "__main__":
    run(build())
