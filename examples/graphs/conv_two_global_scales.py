"""A convolution times two numbers that lie in memory. The plain convolution is a second output."""

from _demo import run

import spotweld


def build(n: int = 32, c: int = 32, size: int = 7, k: int = 256) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float16")
    w = g.input("w", (k, c, 1, 1), "float16")
    s1, s2 = (g.input(name, (), "float32") for name in ("s1", "s2"))
    conv = g.conv(x, w)
    g.output("conv", conv)
    g.output("y", conv * s1 * s2, "float16")
    return g


if __name__ == "__main__":
    run(build())
