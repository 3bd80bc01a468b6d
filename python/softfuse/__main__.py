"""softfuse's command line."""

import argparse

import torch

from softfuse._check import check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m softfuse", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "run each kernel that this machine can take, and compare it with float64"
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument(
        "--device", help="such as cuda:1 or cpu; by default the GPU, if there is one"
    )
    # The calls are tiny, and on a busy machine many threads would mostly wait for each other.
    torch.set_num_threads(min(2, torch.get_num_threads()))
    return 0 if check(parser.parse_args().device) else 1


if __name__ == "__main__":
    raise SystemExit(main())
