"""The launcher's command line."""

import argparse
import sys
from pathlib import Path

from ._job import DEFAULT_GRACE, run_job


def main() -> int:
    """Runs the job, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m jaxkv.launch",
        description="Runs a script as the workers of one job on this machine, on loopback only.",
    )
    parser.add_argument("-n", "--num-workers", type=int, required=True, metavar="N")
    parser.add_argument(
        "--grace-period",
        type=float,
        default=DEFAULT_GRACE,
        metavar="SECONDS",
        help="how long the workers have to save and end after a signal (%(default)g)",
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    if options.num_workers < 1:
        parser.error(f"-n must be at least 1, but got {options.num_workers}")
    if not options.grace_period >= 0:
        parser.error(f"--grace-period must be 0 or more, but got {options.grace_period}")
    if not options.script.exists():
        parser.error(f"there is no script at {options.script}")
    command = [str(options.script), *options.arguments]
    return run_job(options.num_workers, command, options.grace_period)


if __name__ == "__main__":
    sys.exit(main())
