"""The README's picture of a step's time in each library."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders.lineup import LIBRARIES, RULES
from benchmarks.step.peers import Results

_COLOURS = {"jaxkv": "tab:blue", "torch": "tab:orange", "fbgemm": "tab:green", "mxnet": "tab:gray"}


def draw(results: Results, path: Path) -> None:
    """Draws the first workload. Dense optax would dwarf the others, and is left out."""
    first = next(iter(results))[0]
    races = {rule: race for (workload, rule), race in results.items() if workload == first}
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    panels = figure.subplots(1, len(races), sharex=True, squeeze=False)[0]
    for axes, (rule, race) in zip(panels, races.items(), strict=True):
        names = [name for name in _COLOURS if name in race]
        times = [1e3 * race[name].seconds.median for name in names]
        titles = [LIBRARIES[name].title for name in names]
        bars = axes.barh(titles, times, color=[_COLOURS[name] for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=RULES[rule], ylim=(len(names) - 0.5, -0.5))
        axes.margins(x=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Milliseconds a step on workload {first}; shorter is better", size="medium")
    figure.savefig(path, dpi=110)
