"""The disk cache of binaries. A file's name is the hash of all that made it, so none can be stale."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

import platformdirs

from tilewright.backends.target import Build
from tilewright.errors import ToolchainError

T = TypeVar("T")
# A file ends in the hash of the rest of it. Loaders ignore what follows a binary.
DIGEST_BYTES = hashlib.sha256().digest_size


def preferred_directory() -> Path | None:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    try:
        default = platformdirs.user_cache_path("tilewright")
    except RuntimeError:  # no home
        return None
    return default if default.is_absolute() else None


def fetch(build: Build, load: Callable[[Path], T]) -> T:
    """Load the binary, after building it unless an intact one is there.

    Where the cache cannot be written or run from, a private temporary folder serves this process.
    """
    name = hashlib.sha256("\0".join(build.key).encode()).hexdigest()[:40] + build.suffix
    binary, failure = None, None
    for folder in _directories():
        path = folder / name
        try:
            if not _is_intact(path):
                binary = binary or build.run()
                _publish(path, binary)
            return load(path)
        except OSError as error:
            failure = error
    raise ToolchainError(
        f"cannot store or load a compiled kernel: {failure}",
        "free some disk space, or set TILEWRIGHT_CACHE_DIR to a folder that you can write to and run from",
    )


def read(path: Path) -> bytes:
    return path.read_bytes()[:-DIGEST_BYTES]


def _directories() -> Iterator[Path]:
    if preferred := preferred_directory():
        yield preferred
    with contextlib.suppress(OSError):
        yield _private_directory(os.getpid())


@cache
def _private_directory(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="tilewright-cache-")
    # A forked child inherits this handler, and must leave its parent's folder alone.
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    return Path(folder)


def _is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def _publish(path: Path, binary: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(handle, "wb") as file:
            file.write(binary + hashlib.sha256(binary).digest())
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
