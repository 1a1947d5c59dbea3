"""Each device makes its own part of a table, with the bits that the whole would have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.distributed import meshes
from jaxkv.tables import Policy
from jaxkv.tables.mesh import Layouts, placement
from jaxkv.tables.mesh._shards import Shards
from tests.tables.mesh.runs import make_trainer


def normal(rows=10_001, width=12):
    return 0.1 * jax.random.normal(jax.random.key(0), (rows, width))


def running_sums():
    return jnp.cumsum(jnp.round(8 * normal()), axis=0)


@pytest.fixture
def nothing_passes_through_the_host(monkeypatch):
    monkeypatch.setattr(Shards, "filled", lambda *_: pytest.fail("A table was on the host."))


@pytest.mark.usefixtures("nothing_passes_through_the_host", "full_optimisation")
@pytest.mark.slow
@pytest.mark.parametrize(("devices", "pack"), [(3, True), (4, False), (1, True)])
def test_parts_have_the_bits_of_the_whole(devices, pack):
    def make():
        layer = jax.nn.initializers.orthogonal()(jax.random.key(1), (5, 6))
        return {
            "table": normal().at[0].set(0),
            "narrow": normal(7, 3).astype("bfloat16"),
            "w": layer,
        }

    trainer = make_trainer(jaxkv.adam(0.1), devices, shard=True, pack=pack)
    found, expected = trainer.params(trainer.init(make)), jax.jit(make)()

    for name in ("table", "narrow"):
        np.testing.assert_array_equal(found[name], expected[name], strict=True)
    np.testing.assert_allclose(found["w"], expected["w"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("nothing_passes_through_the_host")
def test_any_other_initializer_runs_whole_with_a_warning():
    trainer = make_trainer(jaxkv.sgd(0.1), 3, shard=True)
    with pytest.warns(UserWarning, match="made whole.*cumsum"):
        state = trainer.init(running_sums)

    np.testing.assert_array_equal(trainer.params(state), jax.jit(running_sums)())


@pytest.mark.parametrize("pack", [False, True])
def test_a_part_of_a_random_table_takes_little_scratch(pack):
    rows, width, mesh = 4_000_000, 64, meshes.mesh_over(jax.devices())
    like = jax.ShapeDtypeStruct((rows, width), np.float32)
    plan, _ = Layouts(mesh, True, pack).plan(like, Policy(jaxkv.sgd(0.1)))

    lowered = placement.make_params(lambda: normal(rows, width), plan, mesh, lambda f: f.lower())

    report = jaxkv.audit(lowered)
    assert report.scratch_bytes <= 3 * (rows * width * 4 / mesh.size)
    assert not report.collectives


def test_a_table_that_gets_a_dense_gradient_is_not_replicated_without_a_word():
    trainer = jaxkv.Trainer(lambda table, x: jnp.sum(table @ x), jaxkv.sgd(0.1), shard=True)
    with pytest.warns(UserWarning, match="whole of it.*on every device"):
        trainer.lower(trainer.template(lambda: normal(10**6, 4)), np.ones(4, "f"))
