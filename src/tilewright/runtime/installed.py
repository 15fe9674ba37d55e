"""Whether a file is part of Python or of an installed distribution, and so not the user's own source."""

from __future__ import annotations

import csv
import functools
import os
import site
import sysconfig
from pathlib import Path


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith("<frozen ")
    path = Path(os.path.realpath(file))
    return not _standard_folders().isdisjoint(path.parents) or any(
        path.relative_to(folder).parts[0] in _recorded_in(folder) for folder in path.parents
    )


@functools.cache
def _standard_folders() -> frozenset[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return frozenset(Path(os.path.realpath(folder)) for folder in folders)


@functools.cache
def _recorded_in(folder: Path) -> frozenset[str]:
    """The files and folders that an installer has put directly there, as `pip install --target` does."""
    names: set[str] = set()
    try:
        for record in folder.glob("*.dist-info/RECORD"):
            lines = record.read_text(encoding="utf-8", errors="replace").splitlines()
            names.update(row[0].partition("/")[0] for row in csv.reader(lines) if row)
    except OSError:
        pass
    return frozenset(names)
