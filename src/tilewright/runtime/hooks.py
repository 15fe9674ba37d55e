"""What the layers above give to a jitted function. The top-level package sets these as it is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Each loads a module of `tilewright.torch`: the one for calls that PyTorch has to see, and that for Dynamo.
pytorch_calls: Callable[[], Any]
pytorch_dynamo: Callable[[], Any]
