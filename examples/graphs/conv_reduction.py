"""The sum of a convolution for each channel. The convolution itself is never stored."""

from _demo import run

import spotweld


def build(n: int = 32, c: int = 32, size: int = 7, k: int = 256) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float16")
    w = g.input("w", (k, c, 1, 1), "float16")
    g.output("sum", g.sum(g.conv(x, w), (0, 2, 3)))
    return g


if __name__ == "__main__":
    run(build())
