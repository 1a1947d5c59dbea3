"""Compiles the steps for one platform, audits them, and fails if one costs a whole table.

For a GPU it also fails if one adds floats with atomics, or lacks the kernels that it should have,
and if a step on raw ids has a loop.
"""

import contextlib
import functools
import io
import sys
import types
from pathlib import Path

from jax.experimental import topologies

import jaxkv
from jaxkv.kernels import without_kernels

from . import launches, steps

MOST_SCRATCH = 32e6
# Only a TPU's layouts depend on the width.
WIDTHS = {"gpu": [64, 256], "tpu": [8, 16, 32, 64, 100, 128, 256]}


def four_chips(platform):
    if platform == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    h100 = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=h100, topology="1x1x4"
    ).devices


def quiet_audit(program):
    with contextlib.redirect_stdout(io.StringIO()):
        return jaxkv.audit(program)


def shown(name, chips, width, report, passed):
    received = sum(collective.bytes for collective in report.collectives)
    print(
        f"{'ok' if passed else 'FAILED':6} {name:24} chips {chips}  width {width:3}  "
        f"findings {len(report.findings):2}  scratch {report.scratch_bytes / 1e6:7.1f} MB  "
        f"collectives {len(report.collectives):2} ({received / 1e6:.1f} MB)",
        flush=True,
    )
    if not passed:
        print(report, flush=True)
    return passed


def without_loops(devices):
    def has_loop(program):
        return " while(" in program.as_text()

    for name, chips, lower in steps.WITHOUT_LOOPS:
        program = lower(devices[:chips], 64).compile()
        report = quiet_audit(program)
        passed = report.ok and report.scratch_bytes < MOST_SCRATCH and not has_loop(program)
        passed &= {"write_plan", "link_keys"} <= launches.kernels_in(program.as_text())
        yield shown(name, chips, 64, report, passed)
    with without_kernels():
        is_found = has_loop(steps.raw_ids_step(devices[:1], 64).compile())
    print(f"{'ok' if is_found else 'FAILED':6} control: loops", flush=True)
    yield is_found


def fused(devices):
    """`explain_kernels` must report a CUDA kernel for each feature's work, which needs one sort."""
    lowerings = {
        name: functools.partial(steps.trainer_step, devices[:1], 64, optimizer)
        for name, optimizer in steps.FUSED.items()
    }
    lowerings["evicting"] = functools.partial(steps.raw_ids_step, devices[:1], 64)
    for name, lower in lowerings.items():
        paths = jaxkv.explain_kernels(types.SimpleNamespace(lower=lower))
        program = lower().compile()
        report, sorts = quiet_audit(program), launches.sorts_in(program.as_text())
        passed = paths.native and paths.platform == "CUDA" and report.ok and sorts == 1
        if not passed:
            print(f"{paths}\n{sorts} sorts", flush=True)
        yield shown(name, 1, 64, report, passed)


def cached(devices):
    """A cache's directory and its step are several programs, which must all have CUDA kernels."""
    trainer = jaxkv.Trainer(
        steps.loss_fn, steps.OPTIMIZER, devices=devices[:1], offload=True, cache=0.2
    )
    state = trainer.template(lambda: steps.make_params(64))
    report = jaxkv.explain_kernels(trainer, state, steps.BATCH)
    passed = report.native and report.platform == "CUDA"
    passed &= {"giving rows to keys", "stepping rows"} <= dict(report.paths).keys()
    print("ok     cached" if passed else f"FAILED cached\n{report}", flush=True)
    yield passed


def lookups(devices):
    """Outside a step, each device must read its own ids' rows with a kernel, and send nothing."""
    for chips in 1, 4:
        program = steps.scoring(devices[:chips], 64).compile()
        report = quiet_audit(program)
        passed = report.ok and report.scratch_bytes < MOST_SCRATCH and not report.collectives
        passed &= launches.kernels_in(program.as_text()) == {"look_up"}
        yield shown("lookups", chips, 64, report, passed)


def results(platform):
    devices = four_chips(platform)
    for name, chips, lower in steps.IN_PLACE:
        for width in WIDTHS[platform]:
            program = lower(devices[:chips], width).compile()
            report = quiet_audit(program)
            passed = report.ok and bool(report.tables) and report.scratch_bytes < MOST_SCRATCH
            if platform == "gpu":
                # A user's own sharded table is left to XLA.
                text, has_kernels = program.as_text(), name != "jaxkv.jit, sharded"
                passed &= not launches.atomic_sums(text)
                passed &= {"look_up", "visit"} <= launches.kernels_in(text) or not has_kernels
            yield shown(name, chips, width, report, passed)
    for cause, lower in steps.COSTLY.items():
        report = quiet_audit(lower(devices[:1], 128))
        is_found = cause in {finding.cause for finding in report.findings}
        yield shown(f"control: {cause}", 1, 128, report, is_found)
    if platform == "gpu":
        is_found = launches.atomic_sums(steps.dense_gradient(devices[:1], 64).compile().as_text())
        print(f"{'ok' if is_found else 'FAILED':6} control: atomic sums", flush=True)
        yield bool(is_found)
        yield from without_loops(devices)
        yield from fused(devices)
        yield from cached(devices)
        yield from lookups(devices)
        yield from launches.results(devices[0])


if __name__ == "__main__":
    sys.exit(False in list(results(sys.argv[1])))
