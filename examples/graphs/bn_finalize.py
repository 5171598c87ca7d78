"""From a batch's sums to what a batch norm applies and remembers."""

from _demo import run

import spotweld


def build(c: int = 32) -> spotweld.Graph:
    g = spotweld.Graph()
    sums, squares, gain, bias, running_mean, running_variance = (
        g.input(name, (c,), "float32")
        for name in ("sum", "squares", "gain", "bias", "running_mean", "running_variance")
    )
    eps, momentum, count = g.scalar("eps"), g.scalar("momentum"), g.scalar("count")
    mean = sums / count
    variance = g.relu(squares / count - mean * mean)
    inverse_std = g.rsqrt(variance + eps)
    g.output("mean", mean)
    g.output("inverse_std", inverse_std)
    g.output("scale", gain * inverse_std)
    g.output("shift", bias - mean * gain * inverse_std)
    g.output("new_mean", running_mean + momentum * (mean - running_mean))
    g.output("new_variance", running_variance + momentum * (variance * count / (count - 1) - running_variance))
    return g


if __name__ == "__main__":
    run(build(), eps=1e-5, momentum=0.1, count=1568)
