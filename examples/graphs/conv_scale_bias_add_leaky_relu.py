"""A convolution, a scale and a bias per channel, a residual add and a leaky ReLU."""

from _demo import run

import spotweld


def build(n: int = 4, c: int = 24, size: int = 31, k: int = 32, dtype: str = "float16") -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), dtype)
    w = g.input("w", (k, c, 3, 3), dtype)
    s, b = (g.input(name, (1, k, 1, 1), "float32") for name in ("s", "b"))
    z = g.input("z", (n, k, size, size), dtype)
    g.output("y", g.leaky_relu(g.conv(x, w, padding=1) * s + b + z, 0.01), dtype)
    return g


if __name__ == "__main__":
    run(build())
