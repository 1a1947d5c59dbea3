"""NVRTC builds the kernels for real GPUs, and no step for one adds floats with atomics."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import kernels
from jaxkv.kernels._trial import on_trial
from jaxkv.kernels.core._building import _SHARED_HEADERS
from jaxkv.kernels.cuda import Cuda, Emulator, Gpus, _launches, _targets
from tests.kernels import test_agreement, test_arithmetic
from tests.kernels.helpers import launches_in, lowered_for_gpu, make_step
from tests.train.plain_loop import step_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux.")
IDS = np.zeros((40, 3), "int32")


@pytest.fixture
def sources(monkeypatch):
    """Gathers the source of each module that lowering asks for, and builds none."""
    found = []

    def load(_, module):
        found.append(module.source)
        return _launches.Loaded(module, "key")

    monkeypatch.setattr(_launches, "_load", load)
    return found


def loss_fn(table, ids):
    ragged = jaxkv.embedding_bag(table, ids[:, 0], ids[:, 1], "mean", offsets=ids[:9, 2])
    return jnp.sum(ragged**2) + jnp.sum(table[ids].sum(1) * table[ids[:, 0]])


def build(source, capability, folder):
    """The bytes that each kernel keeps outside its registers. Any warning fails."""
    command = Gpus(capability).command(folder / "cubin")
    command += [f"-I{_targets.NATIVE}", f"-I{_SHARED_HEADERS}", "--ptxas-options=-v"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert not done.returncode and "warning" not in done.stderr, done.stderr
    assert (folder / "cubin").read_bytes().startswith(b"\x7fELF")
    return list(map(int, re.findall(r"(\d+) bytes stack frame", done.stderr)))


def rule_cases():
    widths = [128, 1, 13, 64, 6, 256, 1000]
    for i, name in enumerate(test_agreement.FUSED):
        case = name, widths[i % 7], test_agreement.FLOATS[i % 3], i % len(test_agreement.OPTIONS)
        yield pytest.param(*case, marks=[pytest.mark.slow] * (name != "adam"))


@pytest.mark.parametrize(("rule", "width", "dtype", "options"), list(rule_cases()))
def test_each_rule_builds_for_an_a100_and_an_h100(rule, width, dtype, options, sources, tmp_path):
    optimizer = getattr(jaxkv, rule)(0.125, **test_agreement.OPTIONS[options])
    table = jnp.ones((999, width), dtype)

    lowered = lowered_for_gpu(make_step(loss_fn, optimizer), table, optimizer.init(table), IDS)

    assert launches_in(lowered)[-2:] == ["sum_entries", "visit"]
    for capability, source in [(80, sources[-1]), (90, sources[-1]), (90, sources[0])]:
        spilled = build(source, capability, tmp_path)
        assert spilled and (width > 512 or not any(spilled))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_operation_of_a_graph_and_every_other_kernel_builds(capability, sources, tmp_path):
    def function(x, y):
        parts = test_arithmetic.comparisons, test_arithmetic.arithmetic, test_arithmetic.rounding
        parts += test_arithmetic.integers("int32"), test_arithmetic.integers("uint32")
        inexact = jax.lax.rsqrt, jnp.exp, jnp.log, jnp.log1p, jax.lax.erf_inv
        return [z for part in parts for z in part(x, y)] + [own(x) for own in inexact]

    def others(table, ids):
        plan, sums = kernels.merge_and_sum([kernels.Entries(99, ids, table[: len(ids)])])[0]
        return plan, kernels.put_rows(table, ids, sums), kernels.take_rows(table, ids)

    lowered_for_gpu(test_arithmetic.stepped(function), test_arithmetic.X, test_arithmetic.Y)
    lowered_for_gpu(others, jnp.ones((99, 8192)), IDS[:, 0])

    assert len(sources) == 5
    assert all(build(source, capability, tmp_path) for source in sources)


def test_all_directories_share_kernels_that_build_and_need_no_loop(sources, tmp_path):
    def assign(vocabularies, keys):
        return [(own.find(keys), own.assign(keys)) for own in vocabularies]

    vocabularies = [jaxkv.Vocabulary(199, 3, "lfu"), jaxkv.Vocabulary(999)]

    lowered = lowered_for_gpu(assign, vocabularies, jaxkv.to_keys(IDS))

    assert "stablehlo.while" not in lowered.as_text() and len(set(sources)) == 1
    for capability in 80, 90:
        assert set(build(sources[0], capability, tmp_path)) == {0}


@pytest.mark.usefixtures("sources")
def test_the_vocabularies_of_a_step_share_their_launches():
    def loss(tables, batch):
        return sum(jnp.sum(table[batch[name]] ** 2) for name, table in tables.items())

    def launches(names):
        vocabularies = {name: jaxkv.Vocabulary(999) for name in names}
        options = {"vocabularies": vocabularies, "devices": jax.devices()[:1]}
        trainer, batch = jaxkv.Trainer(loss, jaxkv.adam(0.1), **options), dict.fromkeys(names, IDS)
        state = trainer.template(lambda: dict.fromkeys(names, jnp.ones((999, 8))))
        with on_trial(Cuda(Emulator())):
            return launches_in(trainer.lower(state, batch))

    assert launches("abc") == launches("a") != []


def test_lowering_for_a_gpu_builds_its_kernels_where_there_is_none(home):
    def gradient(table, ids):
        return jaxkv.grad(lambda table: jnp.sum(table[ids] ** 2))(table).values

    assert launches_in(lowered_for_gpu(gradient, jnp.ones((9, 77)), IDS)) == ["look_up"]
    assert any(b"jaxkv_look_up" in path.read_bytes() for path in home.glob("*/*"))


def atomic_sums_in(lowered):
    """The scatters that add floats at ids that may repeat."""
    scatters = re.findall(r'(?s)"stablehlo\.scatter"(.*?)stablehlo\.return', lowered.as_text())
    adding = [x for x in scatters if re.search(r"stablehlo\.add .*tensor<b?f\d+>", x)]
    return sum("unique_indices = true" not in x for x in adding)


OPTIMIZERS = {
    "adam": jaxkv.adam(0.1),
    "lamb": jaxkv.lamb(0.1),
    "dense": jaxkv.adam(0.1, sparse_mode="dense"),
    "catch_up": jaxkv.adam(0.1, sparse_mode="catch_up"),
    "clipped": optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.sgd(0.1)),
    "accumulate": jaxkv.accumulate(jaxkv.sgd(0.1), 2),
    "lazy": jaxkv.lazy(optax.adam(0.1)),
    "ema": jaxkv.ema(jaxkv.sgd(0.1), 0.9),
}
PLACEMENTS = {"one": (1, False), "replicated": (4, False), "sharded": (4, True)}


@pytest.mark.usefixtures("sources")
@pytest.mark.parametrize(
    ("optimizer", "placement"),
    [
        pytest.param(x, y, marks=[pytest.mark.slow] * (x != "clipped"))
        for x in OPTIMIZERS
        for y in PLACEMENTS
    ],
)
def test_no_step_of_a_trainer_adds_floats_with_atomics(optimizer, placement):
    count, shard = PLACEMENTS[placement]
    devices = jax.devices()[:count]
    trainer = jaxkv.Trainer(loss_fn, OPTIMIZERS[optimizer], devices=devices, shard=shard)
    program, *arguments = step_program(trainer, trainer.init(jnp.ones((20_000, 8))), IDS)

    lowered = program.trace(*arguments).lower(lowering_platforms=("cuda",))

    assert atomic_sums_in(lowered) == 0
    assert placement != "one" or "visit" in launches_in(lowered)


def test_without_kernels_there_are_no_atomics_either_though_jax_has_them():
    step, table = make_step(loss_fn, jaxkv.sgd(0.1)), jnp.ones((99, 8))
    with kernels.without_kernels():
        assert not atomic_sums_in(lowered_for_gpu(step, table, jaxkv.sgd(0.1).init(table), IDS))
    assert atomic_sums_in(lowered_for_gpu(jax.grad(lambda x: x[IDS].sum()), table)) == 1
