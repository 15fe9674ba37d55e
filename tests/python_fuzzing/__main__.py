"""The long run: `PYTHONPATH=tests python -m python_fuzzing --help`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m python_fuzzing", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--count", type=int, default=2000, help="of programs, one for each seed")
    parser.add_argument(
        "--seed", type=int, default=0, help="the first; a seed gives one program on any Python"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--compiled", action="store_true", help="compile the kernels, not interpret them")
    parser.add_argument("--shrink", type=int, default=50, help="shrink this many failures, shortest first")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz-python"), help="gets the failures")
    parser.add_argument("--save", type=Path, help="write the outcomes to this file")
    parser.add_argument(
        "--compare", type=Path, help="also fail where this saved run was right and ours is not"
    )
    parser.add_argument("--by-snippet", action="store_true", help="count the outcomes for each snippet")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this program and its verdict, only")
    options = parser.parse_args()
    if min(options.count, options.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    return options


def main(options):
    # tvm-ffi would load PyTorch, which takes seconds and which no program uses.
    sys.modules["torch"] = None
    import tilewright.language  # noqa: F401
    from python_fuzzing import campaign
    from python_fuzzing.judge import INVALID, REFUSED, RIGHT, WRONG, judge, runnable
    from python_fuzzing.programs import Program

    del sys.modules["torch"]
    if options.show is not None:
        text = Program(options.show).text
        verdict = judge(text)
        print(runnable(text, verdict))
        return verdict.outcome in (WRONG, INVALID)

    seeds = range(options.seed, options.seed + options.count)
    were_right = campaign.right_in(options.compare, seeds) if options.compare else []
    verdicts = campaign.run(seeds, options.jobs)
    if options.save:
        campaign.save_outcomes(verdicts, options.save)
    if options.by_snippet:
        print(*campaign.by_snippet(verdicts), sep="\n")
    for outcome in (REFUSED, WRONG, INVALID):
        if lines := list(campaign.groups(verdicts, outcome)):
            print(f"{outcome}:", *lines, sep="\n")
    lost = {seed: verdicts[seed] for seed in were_right if verdicts[seed].outcome != RIGHT}
    if options.compare:
        print(f"{len(lost)} of the {len(were_right)} that were right no longer are:", *lost)
        print(*campaign.groups(lost, REFUSED), *campaign.groups(lost, WRONG), sep="\n")
    print(campaign.shares(verdicts), flush=True)

    failures = [seed for seed in seeds if seed in lost or verdicts[seed].outcome in (WRONG, INVALID)]
    for path, verdict in campaign.write(verdicts, failures, options.out, options.jobs, options.shrink):
        print(f"{path}: {verdict.kind}: {verdict.detail}".partition("\n")[0], flush=True)
    return bool(failures)


if __name__ == "__main__":
    chosen = parse_options()
    with tempfile.TemporaryDirectory(prefix="tilewright-fuzz-") as cache:
        os.environ.update(TILEWRIGHT_CACHE_DIR=cache, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        os.environ["TILEWRIGHT_INTERPRET"] = "0" if chosen.compiled else "1"
        sys.exit(main(chosen))
