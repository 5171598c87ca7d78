"""Max pooling, and where in its window each maximum lies."""

from _demo import run

import spotweld


def build(n: int = 1, c: int = 64, size: int = 112, propagate_nan: bool = True) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float16")
    g.output("y", g.max_pool(x, 3, stride=2, padding=1, propagate_nan=propagate_nan))
    g.output("index", g.max_pool_index(x, 3, stride=2, padding=1, propagate_nan=propagate_nan))
    return g


if __name__ == "__main__":
    run(build())
