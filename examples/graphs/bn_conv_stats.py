"""A batch norm and a leaky ReLU, a convolution, and the sums that the next norm needs."""

from _demo import run

import spotweld


def build(n: int = 32, c: int = 32, size: int = 7, k: int = 256, taps: int = 1) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float16")
    w = g.input("w", (k, c, taps, taps), "float16")
    s, b = (g.input(name, (1, c, 1, 1), "float32") for name in ("s", "b"))
    y = g.conv(g.cast(g.leaky_relu(x * s + b, 0.25), "float16"), w, padding=taps // 2)
    wide = g.cast(y, "float32")  # A square may be beyond fp16.
    g.output("y", y)
    g.output("sum", g.sum(wide, (0, 2, 3)))
    g.output("squares", g.sum(wide * wide, (0, 2, 3)))
    return g


if __name__ == "__main__":
    run(build())
