"""The end of a residual block: two norms applied, added and rectified."""

from _demo import run

import spotweld


def build(n: int = 32, c: int = 32, size: int = 7, dtype: str = "float16") -> spotweld.Graph:
    g = spotweld.Graph()
    x1, x2 = (g.input(name, (n, c, size, size), "float16") for name in ("x1", "x2"))
    s1, b1, s2, b2 = (g.input(name, (1, c, 1, 1), "float32") for name in ("s1", "b1", "s2", "b2"))
    g.output("y", g.relu(x1 * s1 + b1 + x2 * s2 + b2), dtype)
    return g


if __name__ == "__main__":
    run(build())
