"""A probe in a process of its own, so that the daemon never imports torch and outlives whatever the probe does."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from monitor.errors import CheckpointError, UserError
from monitor.gates.probe import probe
from monitor.gates.settings import ProbeSettings, Verdict

_FIGURES = (
    "changed_share",
    "kl_divergence",
    "max_abs_diff",
    "relative_change",
    "cosine_similarity",
    "nonfinite_outputs",
)
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10


class ProbeFailed(CheckpointError):
    """The probe gave no verdict. That says nothing of whether the checkpoint is sound."""


def probe_gate(old: Path, new: Path, settings: ProbeSettings, stopping: Callable[[], bool] = lambda: False) -> Verdict:
    """Raises ProbeFailed, also once `stopping` returns True."""
    request = json.dumps({"old": str(old), "new": str(new), "settings": settings.model_dump()}, default=str)
    deadline = time.monotonic() + settings.timeout_seconds
    # -P keeps the working folder, which may be a watched one, off the import path.
    command = [sys.executable, "-P", "-m", __name__, request]
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise ProbeFailed(new, f"the probe could not start ({error})", "check the memory and process limits") from error
    with child:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, log = child.communicate(timeout=_POLL_SECONDS)
                    break
                if stopping():
                    raise ProbeFailed(new, "the probe was stopped", "run `ckptmon probe` for its result")
                if time.monotonic() > deadline:
                    cause = f"the probe took longer than {settings.timeout_seconds:g} s"
                    raise ProbeFailed(new, cause, "raise timeout_seconds or use fewer texts")
        finally:
            child.kill()
    if child.returncode < 0:
        cause = f"the probe was ended by signal {-child.returncode} ({signal.strsignal(-child.returncode)})"
        raise ProbeFailed(new, cause, "check that memory suffices for both models in float32")
    if child.returncode:
        last = log.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise ProbeFailed(new, f"the probe crashed ({last})", "run `ckptmon probe` to see more")
    answer = json.loads(output)
    if "error" in answer:
        raise ProbeFailed(*answer["error"])
    return Verdict(**answer)


def _answer(old: str, new: str, settings: ProbeSettings) -> dict[str, Any]:
    try:
        report = probe(old, new, settings)
    except CheckpointError as error:
        return {"error": [error.path, error.cause, error.remedy]}
    except UserError as error:
        return {"error": [new, str(error), "correct the probe's settings"]}
    figures = {name: value for name in _FIGURES if (value := getattr(report, name)) is not None}
    return {"passed": report.passed, "summary": report.summary, "figures": figures}


def _main(request: dict[str, Any]) -> None:
    settings = ProbeSettings(**request["settings"])
    signal.alarm(math.ceil(settings.timeout_seconds) + _GRACE_SECONDS)  # in case the daemon is killed first
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # whatever a library prints must not mix with the answer
        json.dump(_answer(request["old"], request["new"], settings), channel)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
