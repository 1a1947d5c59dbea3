"""Runs one benchmark, and prints its results as Markdown. `NAME --help` lists its options."""

import argparse
import importlib
import sys

from benchmarks.contenders.agreement import DisagreementError
from benchmarks.options import Options
from benchmarks.workers import WorkerError

# Each module has `add_options(options)` and `run(args)`. Only the chosen one is imported, since
# they need different packages.
BENCHMARKS = {
    "step": ("step.suite", "a step on a CPU, beside other libraries; the Trainer; raw ids"),
    "gpu": ("gpu.suite", "a step on a GPU, beside PyTorch"),
    "store": ("stores.kvstore", "push and pull in one process, beside MXNet"),
    "hosts": ("stores.hosts", "push and pull between processes, beside MXNet"),
    "catch-up": ("catch_up.speed", "the time and memory of catching up"),
    "ratings": ("catch_up.ratings", "the error on MovieLens in each sparse mode"),
    "retrieval": ("catch_up.retrieval", "the recall of lazy Adam and of catching up"),
    "adagrad-start": ("adagrad_start", "the examples' scores by where row-wise Adagrad starts"),
    "keras": ("keras_fit", "a sparse `fit`, beside stock Keras"),
    "checkpoints": ("checkpoints", "checkpoints and exports, and what they cost `fit`"),
    "object-stores": ("object_stores", "saving to an S3 server, beside TensorStore alone"),
    "serving": ("serving", "deltas, and top-k search beside faiss"),
}


def main() -> None:
    parser = Options(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="name", metavar="NAME", required=True)
    for name, (_, summary) in BENCHMARKS.items():
        commands.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args()

    benchmark = importlib.import_module(f"benchmarks.{BENCHMARKS[chosen.name][0]}")
    options = Options(prog=f"{parser.prog} {chosen.name}", description=benchmark.__doc__)
    benchmark.add_options(options)
    args = options.parse_args(rest, argparse.Namespace(tiny=False))
    if args.tiny:
        print("Tiny sizes: these times and verdicts mean nothing.\n")
    try:
        benchmark.run(args)
    except (DisagreementError, WorkerError) as error:
        sys.exit(f"The benchmark stopped: {error}")


if __name__ == "__main__":
    main()
