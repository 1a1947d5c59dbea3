"""Times training steps on a GPU, beside PyTorch's sparse embeddings."""

import argparse
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

# The contenders take turns with the GPU's memory, and JAX never gives its share back.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")

import jax
import numpy as np

from benchmarks import report
from benchmarks.options import Options, rounds_of
from benchmarks.rounds import Rounds, Samples

from .loops import Batches, Fit, Jaxkv, Loop, Torch, Xla
from .models import MODELS, Model, drawn_models
from .raw_ids import raw_over_row_numbers

PEERS = {"torch": Torch, "xla": Xla}
BATCHES, CHECKED_STEPS, PROFILED_STEPS = 8, 3, 16
LEAST_GAIN, MEAN_GAIN, MOST_FOR_FIT = 3, 5, 1.2
# For `sequence` on an H100, from DynamicEmb's `benchmark_results.json` in NVIDIA/recsys-examples.
FBGEMM_MILLISECONDS = {"sgd": 0.96, "adam": 1.35}


def batches_for(model: Model) -> Batches:
    rng = np.random.default_rng(0)
    return [model.draw_batch(rng) for _ in range(BATCHES)]


def timed(
    contenders: Mapping[str, type[Loop]], model: Model, rule: str, rounds: Rounds
) -> dict[str, Samples]:
    """Seconds a step. A GPU has room for one contender at a time, and all must move rows alike."""
    batches, seconds, first_change = batches_for(model), {}, None
    sample = {table: batches[0][table].ravel()[:512] for table in (0, len(model.tables) - 1)}
    for name, make in contenders.items():
        loop = make(model, rule, batches)
        before = np.vstack([loop.rows(*own) for own in sample.items()])
        loop.run(CHECKED_STEPS)
        change = np.vstack([loop.rows(*own) for own in sample.items()]) - before
        first_change = change if first_change is None else first_change
        # A step of SGD may move a weight by only ten of its last places, so rounding shows.
        if not np.linalg.norm(change - first_change) < 0.05 * np.linalg.norm(first_change):
            raise SystemExit(f"With {rule} on {model}, the weights of {name} differ or stay put.")
        seconds |= rounds.run({name: loop.seconds})
        del loop
        gc.collect()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
    return seconds


def race(
    models: Mapping[str, Model], rules: Sequence[str], peers: Sequence[str], rounds: Rounds
) -> None:
    rows, gains = [], []
    for name, model in models.items():
        for rule in rules:
            report.progress(f"{name}, {rule}")
            seconds = timed({"jaxkv": Jaxkv} | {x: PEERS[x] for x in peers}, model, rule, rounds)
            rows.append([name, str(model), rule, *map(report.milliseconds, seconds.values())])
            if "torch" in peers:
                gains.append(seconds["torch"] / seconds["jaxkv"])
                rows[-1].append(report.ratio(gains[-1], at_least=LEAST_GAIN))
    header = ["Model", "Shape", "Rule", "jaxkv", *peers, *["Times faster than torch"] * bool(gains)]
    caption = f"Milliseconds a step on {jax.devices()[0].device_kind}, with JAX {jax.__version__}."
    if gains:
        mean = statistics.geometric_mean(gain.median for gain in gains)
        caption += f" Geometric mean of the gains: {report.judged(f'{mean:.2f}', mean, MEAN_GAIN)}."
    report.print_table("Steps", caption, header, rows)


def fit_over_bare_loop(model: Model, rounds: Rounds) -> None:
    seconds = timed({"loop": Jaxkv, "fit": Fit}, model, "adam", rounds)
    row = [*map(report.milliseconds, seconds.values())]
    row.append(report.ratio(seconds["fit"] / seconds["loop"], at_most=MOST_FOR_FIT))
    caption = f"Milliseconds a step of Adam on {model}. Only `fit` gets its ids from the host."
    report.print_table("fit", caption, ["Bare loop", "fit", "Ratio"], [row])


def kernel_milliseconds(loop: Loop) -> dict[str, float]:
    """The time of each GPU kernel in one step, from JAX's profiler."""
    loop.run(CHECKED_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            loop.run(PROFILED_STEPS)
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: dict[str, float] = {}
    lines = (line for plane in data.planes if "GPU" in plane.name for line in plane.lines)
    for event in (event for line in lines if "Stream" in line.name for event in line.events):
        name = "sort" if "sort" in event.name.lower() else event.name
        times[name] = times.get(name, 0) + event.duration_ns / 1e6 / PROFILED_STEPS
    return times


def profile(model: Model, rules: Sequence[str]) -> None:
    rows = []
    for rule in rules:
        times = kernel_milliseconds(Jaxkv(model, rule, batches_for(model)))
        # What XLA fuses may be work on ids or the loss, so it is listed apart.
        own = {name: time for name, time in times.items() if name.startswith(("jaxkv_", "sort"))}
        total, rest = sum(own.values()), sum(times.values()) - sum(own.values())
        judged = report.judged(f"{total:.3f}", total, at_most=FBGEMM_MILLISECONDS[rule])
        each = ", ".join(f"{name} {time:.3f}" for name, time in own.items())
        rows.append([rule, judged if own else report.ABSENT, each, f"{rest:.3f}"])
    caption = f"Milliseconds a step on {model}. The targets are FBGEMM's, published for an H100."
    header = ["Rule", "Kernels and sort", "Each", "XLA's other kernels"]
    report.print_table("The tables' own kernels", caption, header, rows)


def add_options(options: Options) -> None:
    options.add_selection("--models", MODELS, "the named models", nargs="*")
    options.add_count("--drawn", 4, "how many more to draw", least=0)
    options.add_count("--seed", 0, "of the drawn models", least=0)
    options.add_selection("--rules", FBGEMM_MILLISECONDS, "the optimizers")
    text = "the other contenders (torch)"
    options.add_argument("--peers", nargs="*", choices=PEERS, default=["torch"], help=text)
    options.add_rounds(5)
    options.add_tiny()


def run(args: argparse.Namespace) -> None:
    """Prints the four tables."""
    if jax.default_backend() != "gpu" and not args.tiny:
        raise SystemExit("JAX finds no GPU. Only `--tiny` runs without one.")

    def sized(model: Model) -> Model:
        return model.tiny() if args.tiny else model

    rounds = rounds_of(args)
    models = {name: MODELS[name] for name in args.models} | drawn_models(args.seed, args.drawn)
    profile(sized(MODELS["sequence"]), args.rules)
    fit_over_bare_loop(sized(MODELS["zipf"]), rounds)
    raw_over_row_numbers({name: sized(MODELS[name]) for name in ("zipf", "sequence")}, rounds)
    race({name: sized(model) for name, model in models.items()}, args.rules, args.peers, rounds)
