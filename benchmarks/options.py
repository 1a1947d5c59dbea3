"""The command-line options that benchmarks share."""

import argparse
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks import environments
from benchmarks.rounds import Rounds


class Options(argparse.ArgumentParser):
    """A parser, to which a benchmark adds the shared options that it obeys, and its own."""

    def add_selection(self, flag: str, choices: Iterable[Any], what: str, **more: Any) -> None:
        """Adds an option that picks some of the choices, and by default all."""
        names = list(choices)
        text = f"{what}: any of {', '.join(map(str, names))} (default: all)"
        usual = {"nargs": "+", "choices": names, "default": names, "metavar": "X", "help": text}
        self.add_argument(flag, **usual | more)

    def add_count(self, flag: str, default: int, what: str, least: int = 1) -> None:
        self.add_argument(flag, type=_at_least(least), default=default, help=f"{what} ({default})")

    def add_rounds(self, count: int = 7, turn_seconds: float | None = 0.1) -> None:
        """Adds the options that `rounds_of` reads. With None, a turn has no length to choose."""
        self.add_count("--rounds", count, "turns for each contender", least=2)
        if turn_seconds is not None:
            text = f"length of a turn ({turn_seconds})"
            self.add_argument("--turn-seconds", type=_seconds, default=turn_seconds, help=text)

    def add_tiny(self) -> None:
        self.add_argument("--tiny", action="store_true", help="only check that everything runs")

    def add_plot(self, what: str, default: str | None = None) -> None:
        text = f"draw {what} there" + f" ({default})" * bool(default)
        self.add_argument("--plot", type=_new_file, default=default, metavar="PATH", help=text)

    def add_interpreters(self, names: Iterable[str] = tuple(environments.INSTALLS)) -> None:
        """Adds `--NAME-python` for each of the peers' environments."""
        for name in names:
            text = f"an interpreter or virtual environment with {name}, in place of a new one"
            self.add_argument(f"--{name}-python", type=_interpreter, metavar="PATH", help=text)


def rounds_of(args: argparse.Namespace) -> Rounds:
    return Rounds(2, 1e-3) if args.tiny else Rounds(args.rounds, args.turn_seconds)


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be positive")
    return float(text)


def _new_file(text: str) -> Path:
    if not (path := Path(text)).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{path.parent} does not exist; create it first")
    return path


def _interpreter(text: str) -> str:
    """Accepts an interpreter or a virtual environment's folder."""
    found = shutil.which(os.path.join(text, "bin", "python") if os.path.isdir(text) else text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text} is neither a program nor a virtual environment")
    return os.path.abspath(found)  # Resolving links would leave the virtual environment.
