"""The examples in the README and in the pages under docs/."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)


def examples(page, language="python", section=None):
    """Each one's code, after as many empty lines as make an error's line number point into the page."""
    text = (ROOT / page).read_text()
    span = re.search(rf"(?ms)^## {re.escape(section)}$.*?(?=^## |\Z)", text).span() if section else ()
    fences = [fence for fence in FENCE.finditer(text, *span) if fence[1] == language]
    return ["\n" * text.count("\n", 0, fence.start(2)) + textwrap.dedent(fence[2]) for fence in fences]
