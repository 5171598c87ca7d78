import os
from unittest import mock

import pytest
import torch

pytest.register_assert_rewrite("following")


@pytest.fixture(autouse=True)
def offline_in_a_scratch_folder(tmp_path, monkeypatch):
    """Trainers write files, and change the environment and the number of threads."""
    threads = torch.get_num_threads()
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    torch.set_num_threads(threads)
