"""An FP8 data gradient with delayed scaling. The weights lie as K,R,S,C, or transposed as C,R,S,K."""

from _demo import run

import spotweld


def build(
    n: int = 64, c: int = 256, size: int = 14, k: int = 256, dtype: str = "float8_e4m3fn", transposed: bool = False
) -> spotweld.Graph:
    g = spotweld.Graph()
    dy = g.input("dy", (n, k, size, size), dtype)
    w = g.input("w", (k, c, 3, 3), "float8_e4m3fn", strides=(1, 9 * k, 3 * k, k) if transposed else ())
    d1, d2, s = (g.input(name, (), "float32") for name in ("d1", "d2", "s"))
    t = g.dgrad(dy, w, (n, c, size, size), padding=1) * d1 * d2
    g.output("dx", t * s, "float8_e4m3fn")
    g.output("amax", g.absmax(t))
    return g


if __name__ == "__main__":
    run(build())
