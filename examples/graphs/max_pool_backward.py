"""The gradient of max pooling, from the positions of the maxima. Windows of 3 taps overlap."""

from _demo import run

import spotweld


def build(n: int = 1, c: int = 16, size: int = 10, taps: int = 2) -> spotweld.Graph:
    g = spotweld.Graph()
    dy = g.input("dy", (n, c, size, size), "float16")
    index = g.input("index", dy.shape, "int8")
    g.output("dx", g.max_pool_backward(dy, index, (n, c, 2 * size, 2 * size), taps, stride=2, padding=(taps - 1) // 2))
    return g


if __name__ == "__main__":
    run(build())
