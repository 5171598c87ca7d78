#!/usr/bin/env python3
"""Times the graphs of examples/graphs beside cuDNN's own fusion, or beside PyTorch where cuDNN refuses.

    graphs.py                                  all of them
    graphs.py fp8_conv_amax --sizes large --autotune --verbose

A time is the median over replays of a CUDA graph of ten calls on the same inputs. So at the `listed` shapes most
data sits in the L2 cache, for both sides; the `large` shapes do not fit it. cuDNN's time is that of the fastest of its
heuristics' first plans. PyTorch runs eagerly, in fp16. `bf16` is Spotweld's time for the same graph with bf16 in
place of every 8-bit type. A peer whose results differ from Spotweld's is marked with `!`.

Each graph has a process of its own, so that they compile at once and a crash loses only that one. They take turns on
the GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import spotweld

sys.path.append(str(Path(__file__).parents[1] / "examples" / "graphs"))
demo, reference = importlib.import_module("_demo"), importlib.import_module("_reference")

WIDE = {"n": 128, "c": 128, "k": 128}
LARGE: dict[str, dict[str, Any]] = {
    "conv_scale_bias_add_leaky_relu": {**WIDE, "size": 56},
    "conv_bias_scale_relu": {"n": 8},
    "saved_plan": {"n": 8},
    "conv_index_select": {"n": 32},
    "conv_scale_bias_relu_int8": {"n": 256, "c": 512, "size": 28, "k": 512},
    "pool_scale_bias_relu_int8": {"n": 256, "c": 64, "size": 112},
    "matmul_bias_gelu": {"batch": 8, "m": 2048, "k": 1024, "n": 4096},
    "matmul_dgelu_dbias": {"m": 16384},
    "conv_drelu": {**WIDE, "height": 48, "width": 64},
    "dgrad_drelu": {**WIDE, "size": 58},
    "conv_reduction": {"n": 256, "c": 256, "size": 28},
    "bn_conv_stats": {"n": 256, "c": 256, "size": 28},
    "bn_finalize": {"c": 1 << 22},
    "dual_scale_bias_add_relu": {"n": 128, "c": 256, "size": 56},
    "conv_two_global_scales": {"n": 256, "c": 256, "size": 28},
    "max_pool_with_index": {"n": 128},
    "avg_pool_backward": {"n": 128, "c": 64, "size": 56},
    "max_pool_backward": {"n": 128, "c": 64, "size": 56, "taps": 3},
    "dgrad_drelu_bn_weights": WIDE,
    "fp8_conv_scale": {"n": 256},
    "fp8_conv_amax": {"n": 256},
    "fp8_quantize_transpose": {"c": 256},
    "fp8_dgrad_amax": {"n": 512, "size": 28},
}
EVERY_SIZE = {"fp8_dgrad_amax": {"transposed": True}}  # cuDNN takes FP8 weights for a dgrad only like this.
SCALARS = {"top": 4, "bottom": 160, "eps": 1e-5, "momentum": 0.1, "count": 1568}
CALLS, REPLAYS = 10, 9

Row = dict[str, Any]
Tensors = dict[str, torch.Tensor]


def microseconds(call: Callable[[], object]) -> float:
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(CALLS):
            call()
    # The GPU first spins, so that the host has queued every replay before one starts.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    torch.cuda._sleep(2_000_000)
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(REPLAYS)) * 1000 / CALLS


def agree(ours: Tensors, theirs: Tensors) -> bool:
    """Only shows that a peer did the same job. The tests check the values."""

    def close(a: torch.Tensor, b: torch.Tensor) -> bool:
        a, b = a.float().nan_to_num(), b.float().nan_to_num()
        return bool((a - b).abs().mean() <= 0.02 * a.abs().mean())

    return all(close(ours[name], theirs[name]) for name in ours if name != "index")


def reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Case:
    """One graph at one size."""

    def __init__(self, name: str, size: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        self.sizes = EVERY_SIZE.get(name, {}) | (LARGE[name] if size == "large" else {})
        self.graph = importlib.import_module(name).build(**self.sizes)
        self.file = Path(options.folder, f"{name}.json")
        self.plan = self.compile(self.graph)
        if name == "saved_plan":
            self.plan.save(self.file)
            self.plan = spotweld.load(self.file)
        self.scalars = {x.name: SCALARS[x.name] for x in self.plan.inputs if x.is_scalar}
        with self.turn():
            self.inputs = demo.random_inputs(self.plan)
            if name == "max_pool_backward":  # No maximum lies in the padding.
                self.inputs["index"] += 4 * (self.sizes.get("taps") == 3)
                self.inputs["index"][self.inputs["index"] == 6] = 8
            if name == "bn_finalize":
                self.inputs["squares"] += 2
            self.outputs = self.plan(**self.inputs, **self.scalars)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with open(Path(self.options.folder, "gpu.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def compile(self, graph: spotweld.Graph) -> spotweld.Plan:
        plan = graph.compile("cuda")
        with self.turn():
            return plan.autotune() if self.options.autotune else plan

    def time_spotweld(self) -> Row:
        with self.turn():
            return {"us": microseconds(lambda: self.plan(**self.inputs, **self.scalars)), "plan": str(self.plan)}

    def time_bf16(self) -> Row:
        self.graph.save(self.file)
        file = json.loads(re.sub(r'"(float8_\w+|int8)"', '"bfloat16"', self.file.read_text()))
        del file["graph"]["checksum"]
        self.file.write_text(json.dumps(file))
        plan = self.compile(spotweld.Graph.load(self.file))
        with self.turn():
            inputs = demo.random_inputs(plan)
            return {"bf16": microseconds(lambda: plan(**inputs))}

    def time_cudnn(self) -> Row:
        import cudnn

        import cudnn_graphs

        handle = cudnn.create_handle()
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        with self.turn():
            outputs = {
                k: torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device="cuda")
                for k, y in self.outputs.items()
            }
            inputs = self.inputs | {
                k: torch.tensor(v, dtype=torch.int32 if isinstance(v, int) else None, device="cuda")
                for k, v in self.scalars.items()
            }
            # Some of cuDNN's engines want the per-channel vectors in fp16.
            narrow = {k: x.half() if k in ("s", "b") and x.dim() > 0 else x for k, x in inputs.items()}

        times, failure = [], Exception("no plan builds")
        for data in (inputs, narrow):
            for contraction in cudnn_graphs.contraction_types(next(iter(inputs.values())).dtype):
                try:
                    graph, memory = cudnn_graphs.declare(self.name, data, outputs, handle, contraction)
                    for call in cudnn_graphs.plans(graph, memory, handle, self.options.plans):
                        with self.turn():
                            for y in outputs.values():
                                y.zero_()  # cuDNN may add a reduction to what is there.
                            call()
                            same = agree(self.outputs, outputs)
                            times.append((not same, microseconds(call)))
                except Exception as error:
                    failure = error
            if times:
                return {"peer": "cuDNN", "peer_us": min(times)[1], "agrees": not min(times)[0]}
        raise failure

    def time_pytorch(self) -> Row:
        function = getattr(reference, self.name)
        with self.turn():
            # Only the conversion of 8-bit data is timed: a PyTorch user would hold all else in fp16 already.
            inputs = dict(self.inputs)
            if any(x.itemsize < 4 for x in inputs.values()):
                inputs = {k: x.half() if x.dtype == torch.float32 else x for k, x in inputs.items()}
            if "index" in inputs:
                inputs["index"] = reference.image_index(inputs["index"], self.sizes.get("taps", 2))

            def store(y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
                if like.itemsize > 1 or y.dtype == torch.int64:
                    return y
                return torch.empty_like(like).copy_(y.round().clamp(-128, 127) if like.dtype == torch.int8 else y)

            def call() -> Tensors:
                wide = {k: x.half() if x.itemsize == 1 else x for k, x in inputs.items()}
                return {k: store(y, self.outputs[k]) for k, y in function(**self.sizes | self.scalars | wide).items()}

            return {"peer": "PyTorch", "agrees": agree(self.outputs, call()), "peer_us": microseconds(call)}


def measure(name: str, options: argparse.Namespace) -> None:
    """Prints each finding at once, as a line of JSON, so that a crash leaves the earlier ones."""

    def attempt(size: str, who: str, time: Callable[[], Row]) -> bool:
        try:
            row = time()
        except Exception as error:
            row = {f"{who} failed": reason(error)}
        print("\n" + json.dumps({"name": name, "size": size, **row}), flush=True)
        return f"{who} failed" not in row

    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    for size in options.sizes:
        case = Case(name, size, options)
        attempt(size, "Spotweld", case.time_spotweld)
        if size == "large" and "w" in case.inputs and case.inputs["w"].itemsize == 1:
            attempt(size, "bf16", case.time_bf16)
        if not attempt(size, "cuDNN", case.time_cudnn):
            attempt(size, "PyTorch", case.time_pytorch)


def launch(name: str, options: argparse.Namespace) -> list[Row]:
    command = [sys.executable, __file__, *sys.argv[1:], "--folder", options.folder, "--only", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output, errors = process.communicate(timeout=options.timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            output, errors = process.communicate()[0], f"stopped after {options.timeout} s"
    rows = {size: {"name": name, "size": size} for size in options.sizes}
    for finding in (json.loads(line) for line in output.splitlines() if line.startswith('{"name"')):
        rows[finding["size"]] |= finding
    if process.returncode:
        rows[options.sizes[-1]]["process failed"] = f"status {process.returncode}: {' '.join(errors.split())[-300:]}"
    return list(rows.values())


def peer_of(row: Row) -> str:
    return row.get("peer", "-") + ("" if row.get("agrees", True) else "!")


def report(rows: list[Row], sizes: list[str], verbose: bool = False) -> Iterator[str]:
    for size in sizes:
        yield f"\n{size + ' shapes':<31} {'us':>8} {'peer us':>8} {'speedup':>8}  peer"
        speedups = []
        for row in (row for row in rows if row["size"] == size):
            us, peer_us = row.get("us", torch.nan), row.get("peer_us", torch.nan)
            peer = peer_of(row)
            bf16 = f"  bf16 {row['bf16']:.1f} us, {row['bf16'] / us:.2f}x" if "bf16" in row else ""
            yield f"{row['name']:<31} {us:8.1f} {peer_us:8.1f} {peer_us / us:8.2f}  {peer}{bf16}"
            if verbose and "plan" in row:
                yield from (f"  {line}" for line in row["plan"].splitlines() if line.startswith("  kernel"))
            if peer == "cuDNN" and "us" in row:
                speedups.append(peer_us / us)
        if speedups:
            yield (
                f"geometric mean over the {len(speedups)} that cuDNN accepts: "
                f"{statistics.geometric_mean(speedups):.2f}x; the lowest is {min(speedups):.2f}x"
            )
    yield ""
    failures: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for key in (key for key in row if key.endswith(" failed")):
            failures.setdefault((key, row[key]), []).append(f"{row['name']} ({row['size']})")
    yield from (f"{key} on {', '.join(names)}: {why}" for (key, why), names in failures.items())


def markdown(rows: list[Row], sizes: list[str]) -> Iterator[str]:
    """The table of docs/benchmarks.md."""
    head = ["Graph", "Peer"]
    for size in sizes:
        head += [f"{size.capitalize()} shapes: Spotweld, µs", "Peer, µs", "Speed-up"]
    yield f"| {' | '.join(head)} |\n|{'---|' * len(head)}"
    for name in dict.fromkeys(row["name"] for row in rows):
        own = [row for size in sizes for row in rows if (row["name"], row["size"]) == (name, size)]
        times = [(row.get("us", torch.nan), row.get("peer_us", torch.nan)) for row in own]
        cells = [f"{us:.1f} | {peer_us:.1f} | {peer_us / us:.2f}x" for us, peer_us in times]
        yield f"| `{name}` | {', '.join(dict.fromkeys(map(peer_of, own)))} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="graphs to run; all by default")
    parser.add_argument("--sizes", nargs="+", choices=["listed", "large"], default=["listed", "large"])
    parser.add_argument("--autotune", action="store_true", help="tune Spotweld's plans first")
    parser.add_argument("--plans", type=int, default=3, help="how many of cuDNN's plans to time")
    parser.add_argument("--jobs", type=int, default=12, help="graphs that compile at once")
    parser.add_argument("--timeout", type=int, default=100, help="seconds for one graph")
    parser.add_argument("--verbose", action="store_true", help="print Spotweld's kernels")
    parser.add_argument("--markdown", action="store_true", help="also print the times as one table")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(LARGE):
        parser.error(f"no graph is named {', '.join(unknown)}; there are {', '.join(LARGE)}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    if options.only:
        return measure(options.only, options)

    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as options.folder, ThreadPoolExecutor(options.jobs) as pool:
        rows = [row for some in pool.map(lambda name: launch(name, options), options.names or LARGE) for row in some]
    print(*report(rows, options.sizes, options.verbose), sep="\n")
    if options.markdown:
        print(*markdown(rows, options.sizes), sep="\n")
    if any("Spotweld failed" in row for row in rows):
        sys.exit("Spotweld failed on a graph")


if __name__ == "__main__":
    main()
