"""A batched matrix product, a bias and a GELU. The GELU's input is a second output, for the backward pass."""

from _demo import run

import spotweld


def build(
    batch: int = 1, m: int = 64, k: int = 32, n: int = 64, dtype: str = "float16", tanh: bool = False
) -> spotweld.Graph:
    g = spotweld.Graph()
    a = g.input("a", (batch, m, k), dtype)
    w = g.input("w", (batch, k, n), dtype)
    z = g.matmul(a, w) + g.input("b", (n,), "float32")
    g.output("z", z, dtype)
    g.output("y", g.gelu_tanh(z) if tanh else g.gelu(z), dtype)
    return g


if __name__ == "__main__":
    run(build())
