"""An FP8 convolution, scaled and stored as FP8, which saturates."""

from _demo import run

import spotweld


def build(n: int = 64, c: int = 128, size: int = 56, k: int = 256) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float8_e4m3fn")
    w = g.input("w", (k, c, 3, 3), "float8_e4m3fn")
    s = g.input("s", (), "float32")
    g.output("y", g.conv(x, w, padding=1) * s, "float8_e4m3fn")
    return g


if __name__ == "__main__":
    run(build())
