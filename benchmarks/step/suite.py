"""Times jaxkv beside its peers on CPU, and beside other forms of itself."""

import argparse
from collections.abc import Iterable

from benchmarks import environments, report
from benchmarks.contenders.lineup import LIBRARIES, RULES, Lineup
from benchmarks.options import Options, rounds_of
from benchmarks.raw_ids import containers, vocabularies
from benchmarks.rounds import Rounds
from benchmarks.step import (
    compiling,
    dense_rules,
    features,
    peers,
    plot,
    rewriting,
    trainer,
    variants,
)
from benchmarks.workers import ALLOCATOR
from benchmarks.workloads import WORKLOADS, Workload, drawn_workloads

SECTIONS = ("peers", "drawn", "scaling", "widths", "precision", "compiling", "dense", "trainer")
SECTIONS += ("features", "rewriting", "raw", "containers", "offload")


def add_options(options: Options) -> None:
    options.add_selection("--sections", SECTIONS, "parts of the report")
    options.add_selection("--workloads", WORKLOADS, "for peers")
    options.add_selection("--contenders", LIBRARIES, "for peers and drawn")
    options.add_selection("--rules", RULES, "for all but dense; some tables use only the first")
    options.add_selection("--dense-rules", dense_rules.NAMESAKES, "for dense")
    options.add_selection("--features", features.FEATURES, "for features")
    options.add_count("--seed", 0, "of the drawn shapes", least=0)
    options.add_count("--draws", 16, "how many shapes to draw")
    options.add_count("--feature-draws", 6, "how many of them for features", least=0)
    options.add_rounds()
    options.add_tiny()
    options.add_plot("the peers' times")
    options.add_interpreters()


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


def run(args: argparse.Namespace) -> None:
    """Runs the sections that the command line selects."""
    rounds = rounds_of(args)
    pythons = {name: getattr(args, f"{name}_python") for name in environments.INSTALLS}
    names = [name for name in LIBRARIES if name in args.contenders]

    def sized(workload: Workload) -> Workload:
        return workload.tiny() if args.tiny else workload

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
    if "features" in args.sections:
        workloads = {"b": WORKLOADS["b"]} | drawn_workloads(args.seed, args.feature_draws)
        features.run(rounds, {key: sized(x) for key, x in workloads.items()}, args.features)
    if "rewriting" in args.sections:
        rewriting.run(rounds, sized(WORKLOADS["a"]))
    rules = [rule for rule in ("adam", "rowwise_adagrad") if rule in args.rules] or args.rules
    if "raw" in args.sections:
        peer = (
            (pythons["torchrec"] or environments.prepare("torchrec")) if "torch" in names else None
        )
        vocabularies.run_raw_ids(rounds, sized(WORKLOADS["b"]), rules, peer)
    if "containers" in args.sections:
        containers.run(rounds, args.seed, args.tiny)
    if "offload" in args.sections:
        vocabularies.run_offload(rounds, sized(WORKLOADS["b"]), rules)
