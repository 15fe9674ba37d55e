"""A process that takes jobs from the pool's folder until none is left, or one has spoilt its GPU context."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from gpu_report.records import FAILED, PASSED, SKIPPED, Failure, Skip, replace_text


def serve(folder: Path, log: Path) -> None:
    queue = json.loads((folder / "jobs.json").read_text())
    faulthandler.enable()
    parent = os.getppid()
    for number, job in enumerate(queue["jobs"]):
        if os.getppid() != parent:  # the command was killed
            return
        if not _claim(folder / f"{number}.claim", log):
            continue
        faulthandler.dump_traceback_later(queue["job_seconds"], exit=True)
        result = _result(job["function"], job["arguments"])
        if error := _sticky_error():
            print(f"The GPU's context is lost, so the next job gets a new process: {error}")
        faulthandler.cancel_dump_traceback_later()
        replace_text(folder / f"{number}.result", json.dumps(result | {"log_end": log.stat().st_size}))
        if error:
            return


def _claim(path: Path, log: Path) -> bool:
    """Making a link fails if another worker has, and shows the whole content at once."""
    if path.exists():
        return False
    own = log.with_suffix(".claim")
    own.write_text(
        json.dumps({"log": str(log), "log_start": log.stat().st_size, "started": time.monotonic()})
    )
    try:
        path.hardlink_to(own)
    except FileExistsError:
        return False
    finally:
        own.unlink()
    return True


def _result(function: str, arguments: list[Any]) -> dict[str, Any]:
    module, _, name = function.rpartition(".")
    try:
        return {"status": PASSED, "data": getattr(importlib.import_module(module), name)(*arguments)}
    except Skip as reason:
        return {"status": SKIPPED, "detail": str(reason)}
    except Failure as failure:
        return {"status": FAILED, "detail": str(failure)}
    except Exception:
        return {"status": FAILED, "detail": traceback.format_exc()}


def _sticky_error() -> str | None:
    """After a device-side assertion, a bad access or a failed capture, every later call would fail too."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            # A capture that failed half way leaves the random generator unusable.
            torch.rand(1, device="cuda").item()
            # Workers share the card.
            torch.cuda.empty_cache()
        except RuntimeError as error:
            return str(error)
    return None


if __name__ == "__main__":
    serve(Path(sys.argv[1]), Path(sys.argv[2]))
    # A lost context can hang the interpreter's own exit.
    os._exit(0)
