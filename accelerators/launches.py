"""Compiles steps with the CUDA kernels for an H100, and counts their launches and scratch."""

import re
import time

import jax
import numpy as np

import jaxkv
from benchmarks.gpu.models import MODELS, RATE, Model, first_tables, make_step

MOST_LAUNCHES = 17
MODELS = {name: MODELS[name] for name in ("bags", "clicks", "dlrm")}
MODELS["60 tables"] = Model([(50_000 + i, 1 + i % 5) for i in range(60)], 32, 2048)


def atomic_sums(text):
    """How many of a compiled program's scatters add floats at ids that may repeat."""
    adders = re.findall(r"(?m)^(%\S+) .*\{\n(?:  .*\n)*?  ROOT \S+ = b?f\d+\[\] add\(", text)
    scatters = (line for line in text.splitlines() if " scatter(" in line)
    return sum(
        "unique_indices=true" not in line and re.search(r"to_apply=(%[\w.-]+)", line)[1] in adders
        for line in scatters
    )


def kernels_in(text):
    return set(re.findall(r'kernel = "(\w+)_\w+"', text))


def sorts_in(text):
    """XLA's own, and those that it leaves to NVIDIA's library."""
    return len(re.findall(r'[)}\]] sort\(|custom_call_target="[^"]*(?:RadixSort|cub_sort)', text))


def most_scratch(model):
    """The bags' sums and their gradient, the sort's lists, and the tiles. No bag's rows."""
    row = 4 * model.width
    return 2.1 * len(model.tables) * model.bags * row + model.num_ids * (32 + row / 15)


def compiled(model, device):
    optimizer, mesh = jaxkv.adam(RATE), jax.sharding.Mesh([device], ("one",))
    tables = jax.eval_shape(lambda: first_tables(model))
    given = (
        (tables, jax.eval_shape(optimizer.init, tables)),
        model.draw_batch(np.random.default_rng()),
    )
    sharding = jax.NamedSharding(mesh, jax.P())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), given)
    return make_step(optimizer).lower(*types).compile()


def results(device):
    for name, model in MODELS.items():
        start = time.perf_counter()
        program = compiled(model, device)
        seconds, text = time.perf_counter() - start, program.as_text()
        entry = text[text.index("\nENTRY") :]
        launches = len(re.findall(r"[)}\]] (?:fusion|custom-call|sort|scatter|copy)\(", entry))
        scratch = program.memory_analysis().temp_size_in_bytes
        passed = launches <= MOST_LAUNCHES and scratch <= most_scratch(model)
        passed &= {"look_up", "visit"} <= kernels_in(text) and not atomic_sums(text)
        print(
            f"{'ok' if passed else 'FAILED':6} {name:24} launches {launches:3}  scratch "
            f"{scratch / 1e6:7.1f} MB  atomic sums {atomic_sums(text)}  {seconds:.1f} s",
            flush=True,
        )
        yield passed
