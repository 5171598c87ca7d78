"""A plan saved as JSON, then loaded and run by a new process, which compiles nothing."""

import subprocess
import sys
import tempfile
from pathlib import Path

from _demo import choose_device, show
from conv_bias_scale_relu import build

import spotweld

if __name__ == "__main__":
    if sys.argv[-1].endswith(".json"):
        show(spotweld.load(sys.argv[-1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.json")
            build().compile(choose_device()).save(path)
            subprocess.run([sys.executable, __file__, path], check=True)
