"""Times jaxkv beside its peers on CPU, and prints the results as Markdown."""

import argparse
import os
import shutil
from collections.abc import Iterable

from benchmarks import (
    compiling,
    containers,
    dense_rules,
    environments,
    peers,
    plot,
    raw_ids,
    report,
    rewriting,
    trainer,
    variants,
)
from benchmarks.agreement import DisagreementError
from benchmarks.lineup import LIBRARIES, RULES, Lineup
from benchmarks.rounds import Rounds
from benchmarks.workers import ALLOCATOR, WorkerError
from benchmarks.workloads import WORKLOADS, Workload, drawn_workloads

SECTIONS = ("peers", "drawn", "scaling", "widths", "precision", "compiling", "dense", "trainer")
SECTIONS += ("rewriting", "raw", "containers", "offload")


def _interpreter(text: str) -> str:
    """Accepts an interpreter or a virtual environment's folder."""
    found = shutil.which(os.path.join(text, "bin", "python") if os.path.isdir(text) else text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text} is neither a program nor a virtual environment")
    return os.path.abspath(found)  # Resolving links would leave the virtual environment.


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def add_selection(flag: str, choices: Iterable[str], what: str) -> None:
        names = list(choices)
        text = f"{what}: any of {', '.join(names)} (default: all)"
        parser.add_argument(flag, nargs="+", choices=names, default=names, metavar="X", help=text)

    add_selection("--sections", SECTIONS, "parts of the report")
    add_selection("--workloads", WORKLOADS, "for peers")
    add_selection("--contenders", LIBRARIES, "for peers and drawn")
    add_selection("--rules", RULES, "for all but dense; some tables use only the first")
    add_selection("--dense-rules", dense_rules.NAMESAKES, "for dense")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes (0)")
    parser.add_argument("--draws", type=int, default=16, help="how many shapes to draw (16)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender (7)")
    parser.add_argument("--turn-seconds", type=float, default=0.1, help="length of a turn (0.1)")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--plot", metavar="PATH", help="draw the peers' times there")
    for name in environments.INSTALLS:
        parser.add_argument(
            f"--{name}-python",
            type=_interpreter,
            metavar="PATH",
            help=f"an interpreter or virtual environment with {name}, in place of a new one",
        )
    args = parser.parse_args()
    if args.rounds < 2 or not args.turn_seconds > 0:
        parser.error("--rounds must be at least 2, and --turn-seconds positive")
    return args


def _print_setup(lineup: Lineup, rounds: Rounds, names: Iterable[str]) -> None:
    rows = [["Machine", report.hardware()], ["Allocator", f"`GLIBC_TUNABLES={ALLOCATOR}`"]]
    for name in names:
        library = LIBRARIES[name]
        rows.append([library.title, lineup.worker(name, library.settings[0]).call("versions")])
    caption = (
        f"Figures are medians of {rounds.count} alternating rounds, with the quartiles in "
        f"brackets. A turn lasts about {rounds.turn_seconds:g} s, or one step if that is longer."
    )
    report.print_table("Set-up", caption, ["Part", "Details"], rows)


def main() -> None:
    """Runs the sections that the command line selects."""
    args = _parse_arguments()
    rounds = Rounds(2, 1e-3) if args.tiny else Rounds(args.rounds, args.turn_seconds)
    pythons = {name: getattr(args, f"{name}_python") for name in environments.INSTALLS}
    names = [name for name in LIBRARIES if name in args.contenders]

    def sized(workload: Workload) -> Workload:
        return workload.tiny() if args.tiny else workload

    if args.tiny:
        print("Tiny sizes: these times and verdicts mean nothing.\n")
    # Each section has a lineup of its own, so that finished workers give their memory back.
    with Lineup(pythons) as lineup:
        _print_setup(
            lineup, rounds, names if {"peers", "drawn"} & {*args.sections} else ["jaxkv", "optax"]
        )
        if "peers" in args.sections:
            workloads = {key: sized(WORKLOADS[key]) for key in args.workloads}
            rules = dict.fromkeys(workloads, args.rules)
            results = peers.run(lineup, rounds, workloads, rules, names)
            if args.plot:
                plot.draw(results, args.plot)
    if "drawn" in args.sections:
        workloads = {k: sized(x) for k, x in drawn_workloads(args.seed, args.draws).items()}
        rules = {key: [args.rules[i % len(args.rules)]] for i, key in enumerate(workloads)}
        with Lineup(pythons) as lineup:
            peers.run(lineup, rounds, workloads, rules, [x for x in names if x != "optax"])
    if "scaling" in args.sections:
        with Lineup(pythons) as lineup:
            variants.run_scaling(lineup, rounds, sized(variants.SCALING_WORKLOAD), args.rules)
    if "widths" in args.sections:
        with Lineup(pythons) as lineup:
            variants.run_widths(lineup, rounds, sized(WORKLOADS["a"]), args.rules[0])
    if "precision" in args.sections:
        with Lineup(pythons) as lineup:
            variants.run_precision(lineup, rounds, sized(WORKLOADS["a"]), args.rules[0])
    if "compiling" in args.sections:
        counts = (2, 3) if args.tiny else (compiling.TABLES, compiling.MANY_TABLES)
        compiling.run(args.rules, *counts)
    if "dense" in args.sections:
        dense_rules.run(rounds, args.dense_rules, 16 if args.tiny else dense_rules.WIDTH)
    if "trainer" in args.sections:
        trainer.run_overhead(rounds, sized(WORKLOADS["a"]), args.rules)
        trainer.run_scaling(rounds, sized(variants.SCALING_WORKLOAD), args.rules[0])
    if "rewriting" in args.sections:
        rewriting.run(rounds, sized(WORKLOADS["a"]))
    rules = [rule for rule in ("adam", "rowwise_adagrad") if rule in args.rules] or args.rules
    if "raw" in args.sections:
        peer = (
            (pythons["torchrec"] or environments.prepare("torchrec")) if "torch" in names else None
        )
        raw_ids.run_raw_ids(rounds, sized(WORKLOADS["b"]), rules, peer)
    if "containers" in args.sections:
        containers.run(rounds, args.seed, args.tiny)
    if "offload" in args.sections:
        raw_ids.run_offload(rounds, sized(WORKLOADS["b"]), rules)


if __name__ == "__main__":
    try:
        main()
    except (DisagreementError, WorkerError) as error:
        raise SystemExit(f"The benchmark stopped: {error}") from None
