"""Judges the programs of many seeds, and reports, saves and compares their outcomes."""

import collections
import gc
import hashlib
import json
import platform
import re

from python_fuzzing.judge import INVALID, REFUSED, RIGHT, WRONG, Verdict, judge, runnable
from python_fuzzing.processes import Died, isolated_map
from python_fuzzing.programs import Program
from python_fuzzing.shrinking import shrink

FORMAT = 1
HANG_SECONDS = 60
SHRINK_SECONDS = 10
_WARM_UP = "import numpy as np\ncall(tw.jit(lambda x: x + 1 if x[0] > 0 else x), np.ones(2))"


def run(seeds, jobs):
    """The verdict of each seed."""
    judge(_WARM_UP)  # so that no forked process has to import anything
    gc.freeze()  # or look through the modules for garbage
    verdicts = {}
    for seed, result in isolated_map(lambda seed: judge(Program(seed).text), seeds, jobs, HANG_SECONDS):
        verdicts[seed] = Verdict(WRONG, f"the process {result.cause}") if isinstance(result, Died) else result
    return dict(sorted(verdicts.items()))


def shares(verdicts):
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    outcomes = [RIGHT, REFUSED, WRONG, INVALID] if counts[INVALID] else [RIGHT, REFUSED, WRONG]
    parts = ", ".join(f"{counts[each]} {each} ({counts[each] / len(verdicts):.1%})" for each in outcomes)
    return f"{len(verdicts)} programs on Python {platform.python_version()}: {parts}"


def groups(verdicts, outcome):
    """A line for each message, less its names and numbers, with the seeds of its shortest programs."""
    seeds = collections.defaultdict(list)
    for seed, verdict in verdicts.items():
        if verdict.outcome == outcome:
            seeds[re.sub(r"`[^`]*`|'[^']*'|\d+", "_", verdict.kind.partition("\n")[0])[:130]].append(seed)
    for kind, group in sorted(seeds.items(), key=lambda item: -len(item[1])):
        yield f"{len(group):6}  {kind}  (seeds {' '.join(map(str, shortest_first(group)[:3]))})"


def by_snippet(verdicts):
    counts = collections.defaultdict(collections.Counter)
    for seed, verdict in verdicts.items():
        for name in Program(seed).snippets:
            counts[name][verdict.outcome] += 1
    yield f"{'':40}{RIGHT:>8}{REFUSED:>8}{WRONG:>8}"
    for name, count in sorted(counts.items()):
        yield f"{name:40}{count[RIGHT]:8}{count[REFUSED]:8}{count[WRONG]:8}"


def shortest_first(seeds):
    return sorted(seeds, key=lambda seed: len(Program(seed).text))


def write(verdicts, seeds, folder, jobs, shrink_count):
    """Writes the seeds' programs, shrinks the shortest, and yields each shrunk one's path and verdict."""

    def save(seed, text, verdict):
        path = folder / f"{verdict.outcome}_{seed}.py"
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(runnable(text, verdict))
        return path, verdict

    def shrunk(seed):
        text = shrink(Program(seed).text, lambda text: judge(text)[:2] == verdicts[seed][:2], SHRINK_SECONDS)
        return text, judge(text)

    for seed in seeds:
        save(seed, Program(seed).text, verdicts[seed])
    for seed, result in isolated_map(shrunk, shortest_first(seeds)[:shrink_count], jobs, HANG_SECONDS):
        yield (
            save(seed, Program(seed).text, verdicts[seed])
            if isinstance(result, Died)
            else save(seed, *result)
        )


def _digest(seed):
    return hashlib.sha256(Program(seed).text.encode()).hexdigest()[:12]


def save_outcomes(verdicts, path):
    programs = {seed: [_digest(seed), verdict.outcome, verdict.kind] for seed, verdict in verdicts.items()}
    path.write_text(json.dumps({"format": FORMAT, "python": platform.python_version(), "programs": programs}))


def right_in(path, seeds):
    """Those of the seeds whose programs were right in a saved run."""
    saved = json.loads(path.read_text())
    if saved["format"] != FORMAT:
        raise SystemExit(f"{path} has format {saved['format']}, not {FORMAT}")
    programs = {seed: saved["programs"][str(seed)] for seed in seeds if str(seed) in saved["programs"]}
    if not programs:
        raise SystemExit(f"{path} has none of these seeds")
    if any(digest != _digest(seed) for seed, (digest, *_) in programs.items()):
        raise SystemExit(f"the programs have changed since {path} was saved; save it again")
    return [seed for seed, (_, outcome, _) in programs.items() if outcome == RIGHT]
