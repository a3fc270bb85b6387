"""Runs random models under `parallelize` and in eager PyTorch, and prints a line for each.

    launch/mpirun.sh -np 2 python -m tests.fuzz.models --first 0 --count 100

A seed names the same case again in a job of the same size. The status is 1 unless every case
passes or is refused.
"""

import argparse
import faulthandler
import logging
import sys
import time

import distfuse as df
from tests.fuzz.models.checking import SUBJECTS, Outcome, agreed, check, from_all_ranks
from tests.fuzz.models.generator import TRANSFORMERS_SHARE, generate
from tests.fuzz.models.shrinking import shrink

HANG_SECONDS = 300


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--first", type=int, default=0, help="the first seed")
    add("--count", type=int, default=1, help="the number of consecutive seeds")
    add("--seeds", type=int, nargs="+", help="these seeds instead")
    add("--seconds", type=float, default=float("inf"), help="start no case after this time")
    add("--only", help="skip the cases without this block, model, mode or edit")
    add("--transformers", type=float, default=TRANSFORMERS_SHARE, help="their share of the models")
    add("--subject", choices=SUBJECTS, default="parallelize", help="what is compared with eager")
    add("--verbose", action="store_true", help="print each case, and tracebacks")
    add("--shrink", action="store_true", help="print the smallest form of each case that fails")
    return parser.parse_args()


def main():
    options, communicator = parse_arguments(), df.Communicator.instance()
    began, outcomes = time.monotonic(), {x: [] for x in Outcome}
    if not options.verbose:
        logging.disable(logging.WARNING)

    def say(text):
        if communicator.rank() == 0:
            print(text, flush=True)

    def judge(case):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        return agreed(check(case, communicator.device, SUBJECTS[options.subject]))

    for seed in options.seeds or range(options.first, options.first + options.count):
        case = generate(seed, communicator.size(), options.transformers)
        if options.only and options.only not in case.habits():
            continue
        if options.verbose:
            say(case)
        before = time.process_time()
        verdict = judge(case)
        outcomes[verdict.outcome].append(seed)
        line = f"{seed} {verdict.outcome.name.lower()} {time.process_time() - before:.1f}s"
        say(f"{line} [{' '.join(case.habits())}] {verdict.summary}".rstrip())
        if verdict.outcome != Outcome.PASS:
            if options.shrink:
                case, verdict = shrink(case, verdict, judge)
                say(f"It shrinks to {case}\n{verdict.summary}")
            if options.verbose and verdict.details:
                say(verdict.details)
        if float(from_all_ranks(str(time.monotonic() - began))[0]) > options.seconds:
            break
    faulthandler.cancel_dump_traceback_later()

    counts = ", ".join(f"{len(seeds)} {x.name.lower()}" for x, seeds in outcomes.items())
    say(f"{sum(map(len, outcomes.values()))} cases on {communicator.size()} ranks: {counts}")
    for outcome, seeds in outcomes.items():
        if seeds and outcome != Outcome.PASS:
            say(f"{outcome.name.lower()}: --seeds {' '.join(map(str, seeds))}")
    return any(seeds for outcome, seeds in outcomes.items() if outcome > Outcome.REFUSAL)


if __name__ == "__main__":
    sys.exit(int(main()))
