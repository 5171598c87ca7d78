"""Plans for an H100 on the CPU. Nothing is compiled or run, so the results stay unwritten."""

from spotweld import _core
from spotweld._fuse.node import FusedNode


def plan_for_h100(monkeypatch):
    plain = _core.Recording.compile
    monkeypatch.setattr(_core.Recording, "compile", lambda records, _, **options: plain(records, "sm_90", **options))
    monkeypatch.setattr(_core.Executable, "load", lambda _: None)
    monkeypatch.setattr(FusedNode, "_run", lambda *_: None)
