"""Has Hypothesis draw programs and shrink those that fail, and counts what really ran."""

import collections
import contextlib
import hashlib
import importlib
import itertools
import math
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import hypothesis

from fuzzing.choices import ONE_EXAMPLE, programs
from fuzzing.worker import PASSED, UNSETTLED, Worker

# For each kind of case, its writer and its share of a long run.
KINDS = {
    "tensors": ("tensor_programs.TensorProgram", 5),
    "rows": ("tensor_programs.RowProgram", 3),
    "orders": ("tensor_programs.OrderProgram", 1),
    "epilogues": ("tensor_programs.EpilogueProgram", 1),
    "random": ("tensor_programs.RandomProgram", 1),
    "stencils": ("pattern_programs.StencilProgram", 1),
    "groups": ("pattern_programs.GroupProgram", 1),
    "across": ("pattern_programs.AcrossProgram", 1),
    "transposes": ("pattern_programs.TransposeProgram", 1),
    "thin": ("pattern_programs.ThinProgram", 1),
    "helpers": ("pattern_programs.HelperProgram", 1),
    "quantized": ("quantized_programs.QuantizedProgram", 2),
    "atomics": ("atomic_programs.AtomicProgram", 1),
    "reshapes": ("tensor_programs.ReshapeProgram", 2),
    "extremes": ("tensor_programs.ExtremeProgram", 2),
    "tiles": ("tile_programs.TileProgram", 2),
    "blocks": ("tile_programs.BlockProgram", 2),
    "matmuls": ("matmul_programs.MatmulProgram", 2),
    "loops": ("loop_programs.LoopProgram", 2),
    "lists": ("list_programs.ListProgram", 1),
    "gradients": ("tensor_programs.GradientProgram", 1),
    "tile_gradients": ("gradient_programs.TileGradientProgram", 1),
    "block_gradients": ("gradient_programs.BlockGradientProgram", 1),
    "loop_gradients": ("gradient_programs.LoopGradientProgram", 1),
    "operators": ("operator_programs.OperatorProgram", 1),
    "graphs": ("graph_programs.GraphProgram", 2),
    "pypto": ("pypto_programs.PyptoProgram", 2),
    "asc": ("asc_programs.AscProgram", 2),
    "asc_cores": ("asc_core_programs.AscCoreProgram", 1),
}
WAYS = ("interpreter", "checker", "passes", "lowered", "cpu", "emulated-cuda", "sanitized")
USUAL_WAYS = ("interpreter", "cpu", "emulated-cuda")
_QUIETLY = hypothesis.settings(ONE_EXAMPLE, verbosity=hypothesis.Verbosity.quiet)


class Fault(Exception):
    pass


class OutOfTime(BaseException):
    """Leaves Hypothesis at once."""


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class Campaign(contextlib.ExitStack):
    """`flags` go to the C compiler."""

    def __init__(self, flags="", shrinking_seconds=60):
        super().__init__()
        self.workers = {
            (sanitized, with_torch): self.enter_context(
                Worker(flags, sanitized=sanitized, with_torch=with_torch)
            )
            for sanitized, with_torch in itertools.product((False, True), repeat=2)
        }
        self.shrinking_seconds = shrinking_seconds
        # For each kind and way, the digests of the distinct programs that ran to a verdict.
        self.ran = collections.defaultdict(set)
        self.unsettled = collections.Counter()
        # Pairs of a program's text and its failure.
        self.faults = []

    def run(self, text, way):
        return self.workers[way == "sanitized", "import torch" in text].run(text, way)

    def fuzz(self, kind, count, ways, seed=0, deadline=math.inf):
        """Runs `count` distinct programs in each of the ways, unless the deadline comes first."""
        ways = [way for way in ways if not kind.startswith("asc") or way != "emulated-cuda"]
        module, _, writer = KINDS[kind][0].partition(".")
        strategy = programs(getattr(importlib.import_module(f"fuzzing.{module}"), writer))
        done = set()
        # Few are unsettled, so this is plenty.
        for number in range(2 * count + 10 if ways else 0):
            if len(done) == count or time.monotonic() > deadline:
                break
            trial = _Trial(self, kind, ways)
            test = _QUIETLY(hypothesis.given(text=strategy)(trial.attempt))
            with contextlib.suppress(Fault, OutOfTime):
                hypothesis.seed(f"{kind} {seed} {number}")(test)()
            done |= trial.settled
            if trial.failures:
                text = min(trial.failures, key=len)
                self.faults.append((text, f"{trial.failing_way}: {trial.failures[text]}"))

    def report(self):
        lines = [f"{'':16}" + "".join(f"{title:>15}" for title in (*WAYS, UNSETTLED))]
        for kind in KINDS:
            counts = [*(len(self.ran[kind, way]) for way in WAYS), self.unsettled[kind]]
            lines.append(f"{kind:16}" + "".join(f"{count:15}" for count in counts))
        total = len(set().union(*self.ran.values()))
        reached = sum((worker.reached for worker in self.workers.values()), collections.Counter())
        counts = ", ".join(f"{name} {count}" for name, count in sorted(reached.items()))
        lines += textwrap.wrap(f"Runs in which a pass changed the ops, or an op was left: {counts}", 110)
        return "\n".join([*lines, f"{total} distinct programs, of which {len(self.faults)} failed"])


class _Trial:
    """One program, and if it fails, the smaller ones that Hypothesis tries in the way that failed."""

    def __init__(self, campaign, kind, ways):
        self.campaign, self.kind, self.ways = campaign, kind, ways
        self.seen, self.settled, self.failures = set(), set(), {}
        self.failing_way, self.stop = None, math.inf
        # Hypothesis takes a method for a test of a class.
        self.attempt = lambda text: self._attempt(text)

    def _attempt(self, text):
        if time.monotonic() > self.stop:
            raise OutOfTime
        if self.seen and text not in self.seen:
            (self._shrink if self.failing_way else self._run)(text)
        self.seen.add(text)
        if text in self.failures:
            raise Fault

    def _run(self, text):
        for way in self.ways:
            verdict = self.campaign.run(text, way)
            if verdict == UNSETTLED:
                self.campaign.unsettled[self.kind] += 1
                return
            self.campaign.ran[self.kind, way].add(digest(text))
            self.settled.add(text)
            if verdict != PASSED:
                self.failing_way, self.failures[text] = way, verdict
                self.stop = time.monotonic() + self.campaign.shrinking_seconds
                return

    def _shrink(self, text):
        if (verdict := self.campaign.run(text, self.failing_way)) not in (PASSED, UNSETTLED):
            self.failures[text] = verdict


def replay(path):
    """Runs a case's file in this process, in the ways that the command line names or else the usual ones."""
    from fuzzing.comparison import compare

    text = Path(path).read_text()
    with tempfile.TemporaryDirectory() as folder, Campaign() as campaign:
        for way in sys.argv[1:] or [way for way in USUAL_WAYS if "cuda" not in way or "'asc'" not in text]:
            print(way, end=": ", flush=True)
            if way == "sanitized":
                print(campaign.run(text, way))
            else:
                compare(text, way, Path(folder))
                print(PASSED)
