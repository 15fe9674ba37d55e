"""The disk cache of binaries. A file's name is the hash of all that made it, so none can be stale."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from tilewright.backends.target import Build
from tilewright.errors import ToolchainError
from tilewright.runtime import folders

T = TypeVar("T")
# A file ends in the hash of the rest of it. Loaders ignore what follows a binary.
DIGEST_BYTES = hashlib.sha256().digest_size
DEFAULT_MEGABYTES = 1000
# Listing a full cache takes as long as a compilation. So it is trimmed to below its limit, and looked at
# only once for each so much of the limit that is written, on average: twenty times within the slack.
TRIMMED_SHARE, SHARE_BETWEEN_LOOKS = 0.9, 0.005
# A partial file that is older than this has lost its writer.
ABANDONED_SECONDS = 3600
# The folder may be one that the user chose, and nothing else in it is ever removed.
_OURS = re.compile(r"tilewright-[0-9a-f]{40}\.[a-z]+(\.\w+\.partial)?")


class Entry(NamedTuple):
    last_used: int
    size: int
    path: Path


def fetch(build: Build, load: Callable[[Path], T]) -> T:
    """Load the binary, after building it unless an intact one is there.

    Where the cache cannot be written or run from, a private temporary folder serves this process. So it
    does if another process evicts the file just before it is loaded.
    """
    digest = hashlib.sha256("\0".join(build.key).encode(errors="surrogateescape")).hexdigest()
    limit, binary, failure = size_limit(), None, None
    for candidate in folders.candidates():
        try:
            with folders.opened(candidate) as folder:
                path = folder / f"tilewright-{digest[:40]}{build.suffix}"
                if _is_intact(path):
                    _mark_used(path)
                else:
                    binary = binary or build.run()
                    # The hash stands in for a random number, which belongs to the user's program.
                    if int(digest[40:48], 16) / 2**32 * SHARE_BETWEEN_LOOKS * limit <= len(binary):
                        trim(folder, TRIMMED_SHARE * limit - len(binary))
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


def size_limit() -> float:
    """In bytes."""
    text = os.environ.get("TILEWRIGHT_CACHE_MEGABYTES") or DEFAULT_MEGABYTES
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e6
    raise ToolchainError(
        f"TILEWRIGHT_CACHE_MEGABYTES is {text!r}, which is not a size", "give a number such as 1000"
    )


def entries(folder: Path) -> list[Entry]:
    """The least recently used first. A file that is still being written is not among them."""
    found = []
    with os.scandir(folder) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                if name := _OURS.fullmatch(file.name):
                    status = file.stat(follow_symlinks=False)
                    is_finished = not name[1] or time.time() - status.st_mtime > ABANDONED_SECONDS
                    if is_finished and stat.S_ISREG(status.st_mode):
                        found.append(Entry(status.st_atime_ns, status.st_size, Path(file.path)))
    return sorted(found)


def trim(folder: Path, size: float) -> None:
    """Remove files until at most `size` bytes are left. A process that has loaded one keeps it."""
    known = entries(folder)
    total = sum(entry.size for entry in known)
    for entry in known:
        if total > size or size <= 0:
            entry.path.unlink(missing_ok=True)
            total -= entry.size


def _is_intact(path: Path) -> bool:
    try:
        status = path.lstat()
        # It may date from a time when the folder was not private.
        if not stat.S_ISREG(status.st_mode) or folders.exposure(path, status):
            return False
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def _mark_used(path: Path) -> None:
    """Reading would not, on most file systems."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _publish(path: Path, binary: bytes) -> None:
    handle, partial = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".partial")
    try:
        with open(handle, "wb") as file:
            file.write(binary + hashlib.sha256(binary).digest())
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
