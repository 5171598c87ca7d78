"""The backward pass through a linear layer and the GELU before it, with the gradient of the GELU's bias."""

from _demo import run

import spotweld


def build(m: int = 2048, k: int = 1024, n: int = 4096) -> spotweld.Graph:
    g = spotweld.Graph()
    dy = g.input("dy", (1, m, k), "float16")
    w = g.input("w", (1, k, n), "float16")
    x = g.input("x", (1, m, n), "float16")
    dx = g.gelu_backward(g.cast(g.matmul(dy, w), "float32"), x)
    g.output("dx", dx, "float16")
    g.output("dbias", g.sum(dx, (0, 1)))
    return g


if __name__ == "__main__":
    run(build())
