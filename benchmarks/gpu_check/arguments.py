"""The words of `make gpu-check ARGS=...`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("tests", "oracle", "resume", "verify", "sweep", "step-time", "llama-chats", "llama-texts")


def parse() -> Namespace:
    parser = ArgumentParser("gpu-check", description="Check hydraspeed on this machine's GPUs.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"run only these: {', '.join(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="rehearse on CPU ranks, with the GPUs hidden")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="each part's time limit")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "outputs", metavar="DIR", help="where a folder of logs is made"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}. Choices: {', '.join(PARTS)}")
    if arguments.timeout is not None and not arguments.timeout > 0:
        parser.error("--timeout must be above 0")
    arguments.parts = arguments.parts or PARTS
    return arguments
