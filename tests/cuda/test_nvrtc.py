"""What a request for GPU kernels says when there is no NVRTC."""

import os
import subprocess
import sys

PROGRAM = """
import spotweld
spotweld._core.set_nvrtc_folders([])  # Hides the one that PyTorch brought.
g = spotweld.Graph()
g.output("y", g.relu(g.input("x", (64, 64), "float32")))
try:
    g.compile("sm_90")
except spotweld.Error as error:
    print(error)
g.compile("cpu")
"""


def test_no_nvrtc(tmp_path):
    for version in (12, 13):
        (tmp_path / f"libnvrtc.so.{version}").touch()  # The loader gives up here, before it finds the system's.
    variables = os.environ | {"SPOTWELD_CACHE_DIR": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, text=True)
    assert "found neither libnvrtc.so.13 nor libnvrtc.so.12" in output and "pip install" in output
