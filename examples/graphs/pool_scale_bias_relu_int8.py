"""Average pooling, a scale and a bias per channel, and a ReLU, from int8 to int8."""

from _demo import run

import spotweld


def build(n: int = 16, c: int = 16, size: int = 32) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "int8")
    s, b = (g.input(name, (1, c, 1, 1), "float32") for name in ("s", "b"))
    g.output("y", g.relu(g.avg_pool(x, 2) * s + b), "int8")
    return g


if __name__ == "__main__":
    run(build())
