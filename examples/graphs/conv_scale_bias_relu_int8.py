"""An int8 convolution with int32 sums. The output rounds to nearest even and saturates."""

from _demo import run

import spotweld


def build(n: int = 16, c: int = 128, size: int = 16, k: int = 256) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "int8")
    w = g.input("w", (k, c, 1, 1), "int8")
    s, b = (g.input(name, (1, k, 1, 1), "float32") for name in ("s", "b"))
    g.output("y", g.relu(g.conv(x, w) * s + b), "int8")
    return g


if __name__ == "__main__":
    run(build())
