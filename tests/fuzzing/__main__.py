"""The long run: `make fuzz`, or `PYTHONPATH=tests python -m fuzzing --help`."""

import argparse
import math
import sys
import time
from pathlib import Path

from fuzzing import index_arithmetic
from fuzzing.campaign import KINDS, USUAL_WAYS, WAYS, Campaign, digest


def main():
    parser = argparse.ArgumentParser(
        "python -m fuzzing", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--count", type=int, default=5000, help="distinct programs, over all kinds")
    parser.add_argument("--spaces", type=int, default=0, help="in which to check 20 index expressions each")
    parser.add_argument("--seed", type=int, default=0, help="the same one gives the same programs")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="of program")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=USUAL_WAYS, help="of running each")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which no program is begun")
    parser.add_argument("--shrink", type=float, default=60, help="seconds for shrinking each failure")
    parser.add_argument("--flags", default="", help="for the C compiler, such as --flags=-O1")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="gets the failing programs")
    options = parser.parse_args()

    shares, deadline = sum(KINDS[kind][1] for kind in options.kinds), time.monotonic()
    if options.spaces:
        print(f"{index_arithmetic.fuzz(options.spaces, options.seed)} distinct index expressions", flush=True)
    with Campaign(options.flags, options.shrink) as campaign:
        for kind in options.kinds:
            share = KINDS[kind][1] / shares
            deadline += options.seconds * share
            known, count = len(campaign.faults), math.ceil(options.count * share)
            campaign.fuzz(kind, count, options.ways, options.seed, deadline)
            for text, failure in campaign.faults[known:]:
                options.out.mkdir(parents=True, exist_ok=True)
                path = options.out / f"{kind}_{digest(text)}.py"
                path.write_text(text + "".join(f"# {line}\n" for line in failure.splitlines()))
                print(
                    f"{path}: {failure.partition(':')[0]}: {failure.strip().splitlines()[-1][:200]}",
                    flush=True,
                )
    print(campaign.report())
    return campaign


if __name__ == "__main__":
    sys.exit(bool(main().faults))
