"""DLPack arrays in the host's pinned memory, and in managed memory."""

import ctypes

import numpy as np
import pytest
import torch

import spotweld

PINNED, ROCM, MANAGED = 3, 10, 13


class Exporter:
    """An array that is known only through DLPack. With `kind`, it claims to lie in that kind of memory."""

    def __init__(self, x, kind=None):
        self.x, self.kind = x, kind

    def __dlpack_device__(self):
        return (self.kind, 0) if self.kind else self.x.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self.x.__dlpack__(**options)
        if self.kind:
            set_device_kind(capsule, self.kind)
        return capsule


def set_device_kind(capsule, kind):
    api, held = ctypes.PyDLL(None), ctypes.py_object(capsule)
    api.PyCapsule_GetName.restype, api.PyCapsule_GetPointer.restype = ctypes.c_char_p, ctypes.c_void_p
    name = api.PyCapsule_GetName(held)
    header = 32 if name == b"dltensor_versioned" else 0
    ctypes.c_int32.from_address(api.PyCapsule_GetPointer(held, name) + header + 8).value = kind


class Unversioned(Exporter):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def product(device, dtype="float32"):
    g = spotweld.Graph()
    g.output("y", g.input("a", (3,), "float32") * g.input("b", (3,), dtype))
    return g.compile(device)


@pytest.mark.parametrize("exporter", [Exporter, Unversioned])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpu_plan_reads_pinned_memory(exporter, dtype):
    a, b = torch.full((3,), 2.0), torch.arange(6, dtype=getattr(torch, dtype))[::2]
    assert product("cpu", dtype)(a=exporter(a, PINNED), b=exporter(b, PINNED))["y"].tolist() == [0, 4, 8]


@pytest.mark.parametrize(("kind", "name"), [(MANAGED, "CUDA's managed memory"), (ROCM, "another kind of device")])
def test_a_cpu_plan_refuses_what_a_gpu_may_be_writing(kind, name):
    with pytest.raises(spotweld.Error, match=f"b must be on cpu, got {name}"):
        product("cpu")(a=torch.ones(3), b=Exporter(torch.ones(3), kind))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_pinned_memory(dtype):
    b = Exporter(torch.arange(3, dtype=getattr(torch, dtype)).pin_memory())
    assert b.__dlpack_device__()[0] == PINNED
    assert product("cpu", dtype)(a=torch.full((3,), 2.0), b=b)["y"].tolist() == [0, 2, 4]
    with pytest.raises(spotweld.Error, match="b must be on cuda:0, got cpu"):
        product("cuda", dtype)(a=torch.ones(3, device="cuda"), b=b)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def managed(cupy):
    x = cupy.ndarray(3, "float32", cupy.cuda.malloc_managed(12))
    x.set(np.float32([1, 2, 3]))
    assert x.__dlpack_device__()[0] == MANAGED
    return x


@pytest.mark.gpu
def test_a_gpu_plan_reads_managed_memory(cupy, managed):
    plan = product("cuda")
    for a in (torch.tensor([1.0, 2, 3], device="cuda"), cupy.asarray([1, 2, 3], "float32"), managed, Exporter(managed)):
        for b in (managed, Exporter(managed)):
            assert plan(a=a, b=b)["y"].tolist() == [1, 4, 9]


@pytest.mark.gpu
def test_a_plan_waits_for_the_stream_that_writes_managed_memory(cupy, managed):
    plan, a, stream = product("cuda"), torch.ones(3, device="cuda"), torch.cuda.Stream()
    plan(a=a, b=managed)
    managed *= 2  # Compiles its kernel.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
    with cupy.cuda.ExternalStream(stream.cuda_stream):
        managed *= 2
        assert plan(a=a, b=Exporter(managed))["y"].tolist() == [4, 8, 12]
