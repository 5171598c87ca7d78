import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2] / "examples" / "graphs"))


@pytest.fixture(autouse=True)
def release_gpu_memory() -> Iterator[None]:
    """A large reference takes gigabytes, and several workers share the GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
