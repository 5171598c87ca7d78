"""Small networks through `quantize`, against PyTorch with the same layers' operands rounded, and in fp64."""

import copy
import warnings
from contextlib import ExitStack

import torch
from torch import bfloat16, float16

import spotweld
from fuzzing.choices import Choices
from fuzzing.networks import SLACK, Drawing, at_any_speed, filled_memory
from spotweld import _core
from spotweld._fuse.calibration import calibration_of
from spotweld._fuse.inspection import probing
from support.machine_code import check_machine_code
from support.memory import POISON


def _simulated(model, x):
    with ExitStack() as stack, spotweld.disabled():
        for module in model.modules():
            if (own := calibration_of(module)) and not own.objection:
                stack.enter_context(probing.rounding({module: ""}, own.limit, getattr(torch, own.dtype)))
        return [y.clone() for y in model(x)]


@at_any_speed()
@torch.no_grad()
def run_quantized(choices: Choices, device: str) -> list[_core.Executable]:
    torch.manual_seed(choices.seed)
    choices.width = lambda: choices.pick(16, 32, 48, 64, 64, 80, 128, 144, 256)
    inputs, (batch, *sides) = choices.width(), choices.pixels(may_be_large=device != "cpu")
    model = Drawing(choices).network(inputs, False).eval().to(device, memory_format=torch.channels_last)
    narrow, switches = choices.pick(bfloat16, float16), choices.switches()
    x = torch.randn(batch, inputs, *sides).to(device, narrow)
    if choices.note("layout", choices.pick("dense", "dense", "planar")) == "dense":
        x = x.to(memory_format=torch.channels_last)
    exclude = [name for name in ("stem", "body", "side") if choices.chance(0.15)]

    with torch.backends.cudnn.flags(enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "quantize: no layer")
        exact = copy.deepcopy(model).double()(x.double())
        spotweld.quantize(
            spotweld.fuse(model, rewrites=switches), [x], choices.pick("int8", "float8_e4m3"), exclude=exclude
        )
        theirs = _simulated(model, x.float())
    runs, executables = [], set()
    with torch.autocast(device, narrow):
        for byte in (POISON, 0):
            with filled_memory(byte, executables):
                runs.append(model(x))
        for plan in spotweld.explain(model, x).plans:
            choices.note_rewrites(plan._graph._recording, switches, device != "cpu")
    for index, (y, again, simulated, wanted) in enumerate(zip(*runs, theirs, exact, strict=True)):
        assert torch.equal(y, again), f"output {index} changed in a second run"
        for order in (2, torch.inf):
            error, usual, size = (z.flatten().norm(order).item() for z in (y - wanted, simulated - wanted, wanted))
            allowed = SLACK * (usual + torch.finfo(narrow).eps * size)
            assert error <= allowed, f"output {index} is off by {error:.3g} in L{order}, and may be by {allowed:.3g}"
    for executable in executables:
        check_machine_code(executable, may_spill=True)
    return list(executables)
