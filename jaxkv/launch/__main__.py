"""The launcher's command line."""

import argparse
import sys
from pathlib import Path

from ._job import run_job


def main() -> int:
    """Runs the job, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m jaxkv.launch",
        description="Runs a script as the workers of one job on this machine, on loopback only.",
    )
    parser.add_argument("-n", "--num-workers", type=int, required=True, metavar="N")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    if options.num_workers < 1:
        parser.error(f"-n must be at least 1, but got {options.num_workers}")
    if not options.script.exists():
        parser.error(f"there is no script at {options.script}")
    return run_job(options.num_workers, [str(options.script), *options.arguments])


if __name__ == "__main__":
    sys.exit(main())
