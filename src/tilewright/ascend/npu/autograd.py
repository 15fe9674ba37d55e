"""What autograd needs of a device that is written in Python."""

from __future__ import annotations

import threading
from typing import Any

import torch

_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1
_interrupted = threading.local()


class DeviceGuard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    def type_(self) -> Any:
        # When a hook or a custom backward raises, the engine calls this from a destructor with that
        # exception still pending, and a failure here would abort the process. Python reports a pending
        # exception at the next call of native code, so take it over until the engine has returned.
        try:
            for _ in map(id, (None,)):
                pass
        except SystemError as error:
            _interrupted.error = error.__cause__
        except BaseException as error:
            _interrupted.error = error
        return _PRIVATE_USE


def register() -> None:
    run_backward = torch.autograd.graph._engine_run_backward

    def run_on_this_thread(*args: Any, **kwargs: Any) -> Any:
        try:
            # The engine has a thread for index 0 at most, and none if it ran before the device was added.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except Exception:
            if (error := vars(_interrupted).pop("error", None)) is None:
                raise
        raise error

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run_on_this_thread
