"""From fp16 to scaled FP8 in another layout, C,H,W,N, with the largest value."""

from _demo import run

import spotweld


def build(n: int = 1024, c: int = 8, size: int = 14) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, size, size), "float16")
    s = g.input("s", (), "float32")
    g.output("y", x * s, "float8_e4m3fn", strides=(1, size * size * n, size * n, n))
    g.output("amax", g.absmax(x))
    return g


if __name__ == "__main__":
    run(build())
