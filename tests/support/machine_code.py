"""Reads a kernel's machine code for faults that are the compiler's, and so show in no source."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
import tempfile

from spotweld import _core

_LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?(.*?)\s*;)", re.MULTILINE)
_PRODUCT = re.compile(r"[HQI]GMMA\.64x(\d+)x\S+ R(\d+)")


@functools.cache
def _disassembler() -> str:
    files = () if shutil.which("nvdisasm") else importlib.metadata.files("nvidia-cuda-nvdisasm")
    return next((str(file.locate()) for file in files if file.name == "nvdisasm"), "nvdisasm")


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([_disassembler(), "-c", file.name], capture_output=True, text=True, check=True).stdout


def local_bytes(executable: _core.Executable) -> dict[str, int]:
    """For each kernel's name, the most stack and spills that a thread has."""
    return {name: size for name, *_, size in sorted(executable.kernels(), key=lambda kernel: kernel[-1])}


def check_machine_code(executable: _core.Executable, may_spill: bool = False) -> None:
    local = local_bytes(executable)
    assert may_spill or not any(local.values()), f"a kernel spills or has a stack: {local}"
    for name, source, log, cubin, _ in executable.kernels():
        assert "serialized" not in log, f"{name} waits for each of its products:\n{log}"
        reads = _early_reads_in(cubin) if '"hopper_' in source else []
        assert not reads, f"{name} reads an accumulator before its products are done: {reads[0]}"


@functools.cache
def _early_reads_in(cubin: bytes) -> list[str]:
    return early_reads(disassemble(cubin))


def early_reads(listing: str) -> list[str]:
    """The instructions that, on some path, touch an accumulator between a wgmma and the wait for all of them."""
    lines = _LINE.findall(listing)
    labels = {label: position for position, (label, _, _) in enumerate(lines) if label}
    found, seen, paths = {}, set(), [(0, frozenset())]
    while paths:
        position, in_flight = state = paths.pop()
        if state in seen or position == len(lines):
            continue
        seen.add(state)
        _, condition, text = lines[position]
        if product := _PRODUCT.match(text):
            columns, first = map(int, product.groups())
            in_flight |= frozenset(range(first, first + columns // 2))
        elif text == "WARPGROUP.DEPBAR.LE gsb0, 0x0":
            in_flight = frozenset()
        elif not in_flight.isdisjoint(map(int, re.findall(r"\bR(\d+)", text))):
            found[position] = text
        if target := re.match(r"BRA.*`\((\S+)\)", text):
            paths.append((labels[target[1]], in_flight))
        if condition or not re.match(r"EXIT|BRA\S* `", text):
            paths.append((position + 1, in_flight))
    return [found[position] for position in sorted(found)]
