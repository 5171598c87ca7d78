"""The gradient of average pooling. Padding may count towards a window's size or not."""

from _demo import run

import spotweld


def build(n: int = 1, c: int = 16, size: int = 10, padding: int = 0, count_padding: bool = True) -> spotweld.Graph:
    g = spotweld.Graph()
    dy = g.input("dy", (n, c, size, size), "float16")
    side = 2 * (size - padding)
    g.output("dx", g.avg_pool_backward(dy, (n, c, side, side), 2, padding=padding, count_padding=count_padding))
    return g


if __name__ == "__main__":
    run(build())
