"""A convolution whose epilogue applies only to the rows that each call names."""

from _demo import run

import spotweld


def build(n: int = 1, c: int = 64, height: int = 168, width: int = 200, k: int = 64, axis: int = 2) -> spotweld.Graph:
    g = spotweld.Graph()
    x = g.input("x", (n, c, height, width), "float16")
    w = g.input("w", (k, c, 3, 3), "float16")
    s, b = (g.input(name, (1, k, 1, 1), "float32") for name in ("s", "b"))
    top, bottom = g.scalar("top", "int32"), g.scalar("bottom", "int32")
    conv = g.conv(x, w, padding=1)
    i = g.index(conv, axis)
    g.output("y", g.select((i < top) | (i > bottom), conv, g.relu(conv * s + b)), "float16")
    return g


if __name__ == "__main__":
    run(build(), top=4, bottom=160)
