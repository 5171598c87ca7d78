"""An FP8 convolution with delayed scaling: undo the operands' scales, record the largest value, scale again."""

from _demo import run

import spotweld


def build(n: int = 64, c: int = 128, size: int = 56, k: int = 256) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float8_e4m3fn")
    w = g.input("w", (k, c, 3, 3), "float8_e4m3fn")
    d1, d2, s = (g.input(name, (), "float32") for name in ("d1", "d2", "s"))
    t = g.conv(x, w, padding=1) * d1 * d2
    g.output("y", t * s, "float8_e4m3fn")
    g.output("amax", g.absmax(t))
    return g


if __name__ == "__main__":
    run(build())
