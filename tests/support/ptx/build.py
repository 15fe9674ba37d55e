"""Compiles the executor, once for each version of its sources."""

import fcntl
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
OUTPUTS = SOURCES.parents[2] / "build" / "ptx"
COMPILER = os.environ.get("CXX", "c++")
# Float instructions change the rounding mode, and must not be fused.
FLAGS = ("-std=c++17", "-O2", "-Wall", "-fPIC", "-fvisibility=hidden", "-frounding-math", "-ffp-contract=off")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _make(output: Path, *arguments: str | Path) -> None:
    if not output.exists():
        partial = output.with_suffix(".partial")
        subprocess.run([COMPILER, *FLAGS, f"-I{SOURCES}", *arguments, "-o", partial], check=True)
        partial.replace(output)


def library_path() -> Path:
    headers = _digest(COMPILER, FLAGS, [path.read_bytes() for path in sorted(SOURCES.rglob("*.h"))])
    objects = {
        source: OUTPUTS / f"{source.stem}-{_digest(headers, source.read_bytes())}.o"
        for source in sorted(SOURCES.rglob("*.cpp"))
    }
    library = OUTPUTS / f"executor-{_digest([path.name for path in objects.values()])}.so"
    if library.exists():
        return library
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    # Of several test processes, one builds and the others wait.
    with (OUTPUTS / "lock").open("w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        list(pool.map(lambda source: _make(objects[source], "-c", source), objects))
        _make(library, "-shared", *objects.values())
    return library


if __name__ == "__main__":
    library_path()
