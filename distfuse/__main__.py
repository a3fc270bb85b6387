"""The command line: `python -m distfuse doctor` and `python -m distfuse plan`."""

import argparse
import sys
from collections.abc import Callable
from typing import TypeVar

from distfuse import doctor
from distfuse.hardware import PRESETS, Hardware
from distfuse.ir.errors import DistfuseError

N = TypeVar("N", int, float)


def _number(kind: type[N], what: str, limit: int) -> Callable[[str], N]:
    def parsed(text: str) -> N:
        try:
            if 0 < (number := kind(text)) <= limit:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {what} above 0, at most {limit}")

    return parsed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m distfuse")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Check the GPU, driver, NVRTC, NCCL and MPI, and run a kernel and a collective."
    commands.add_parser("doctor", help=about, description=about).add_argument(
        "--timeout",
        type=_number(float, "number of seconds", 86400),
        default=60.0,
        metavar="SECONDS",
        help="how long each check may take (default: 60)",
    )
    about = "Choose a mesh and a layout for training a Hugging Face model. It needs no GPU."
    add = commands.add_parser("plan", help=about, description=about).add_argument
    gpus, count = (_number(int, "whole number", limit) for limit in (1 << 17, 1 << 24))
    add("model", metavar="MODEL", help="a name on the Hub, a folder, or a config.json")
    add("--gpus", type=gpus, required=True, metavar="N")
    add("--hardware", type=str.upper, choices=PRESETS, default="H100", help="(default: H100)")
    add("--gpus-per-node", type=gpus, default=8, metavar="N", help="(default: 8)")
    add(
        "--memory",
        type=_number(float, "number of gigabytes", 100_000),
        metavar="GB",
        help="how much of each GPU's memory a step may take (default: all)",
    )
    add(
        "--batch",
        type=count,
        metavar="N",
        help="the samples of all GPUs together (default: 4096 tokens or 64 images for each)",
    )
    add("--sequence", type=count, metavar="N", help="a sample's tokens (default: up to 4096)")
    add("--svg", metavar="FILE", help="draw the timeline and the memory curve")
    return parser


def _plan(given: argparse.Namespace) -> int:
    try:
        from distfuse.huggingface import command
    except ModuleNotFoundError as error:
        print(f"plan needs {error.name}: install distfuse's `huggingface` extra.", file=sys.stderr)
        return 1
    memory = given.memory and max(given.memory * 1e9, 1e6)
    hardware = Hardware.preset(
        given.hardware, ranks_per_node=given.gpus_per_node, memory_bytes=memory
    )
    try:
        command.run(given.model, given.gpus, hardware, given.batch, given.sequence, given.svg)
    except (DistfuseError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def main() -> int:
    given = _parser().parse_args()
    return _plan(given) if given.command == "plan" else doctor.run(given.timeout)


if __name__ == "__main__":
    raise SystemExit(main())  # under a launcher, `sys.exit` would end ranks that have more to say
