"""The `spotweld` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from spotweld import _core
from spotweld._cli import status


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        command(**options)
    except _core.Error as error:
        sys.exit(f"spotweld: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("spotweld", description="A fusion engine for convolutional networks.")
    commands = parser.add_subparsers(required=True, metavar="command")

    info = commands.add_parser("info", help="show versions, GPUs, and what is missing")
    info.set_defaults(command=status.info)

    bench = commands.add_parser("bench", help="time a torchvision or timm model beside PyTorch")
    bench.set_defaults(command=_bench)
    bench.add_argument("name", metavar="MODEL", help="as in resnet50; timm/resnet50 takes timm's where both have one")
    bench.add_argument("--batch", type=_count, help="default: 64 on a GPU, 8 on the CPU")
    bench.add_argument("--size", type=_count, help="the images' height and width; default: the model's own")
    bench.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    bench.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32", "int8", "float8_e4m3"),
        help="autocast's; default: bfloat16 on a GPU, else none. 8 bits imply --eval, and add a quantized row",
    )
    bench.add_argument("--steps", type=_count, default=20, help="how many to time; default: 20")
    bench.add_argument("--eval", dest="training", action="store_false", help="time inference, not forward and backward")
    bench.add_argument("--compile", action="store_true", help="also time torch.compile")

    cache = commands.add_parser("cache", help="show the kernel cache's size, or clear it")
    cache.set_defaults(command=status.cache)
    cache.add_argument("action", nargs="?", choices=("size", "clear"), default="size")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    if int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"expected less than 2^31, got {text}")
    return int(text)


def _bench(**options: Any) -> None:
    try:
        from spotweld._cli.bench import bench
    except ModuleNotFoundError as error:
        raise _core.Error(f"bench: it needs {error.name}, which is not installed") from None
    bench(**options)
