"""A loss that is accepted does not depend on which row an id has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.keys import Record, Vocabularies, checked_function, rows_of
from tests.keys.uses import forms
from tests.keys.uses.forms import WIDTH, N, composed, make_batch

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
PARAMS = {name: RNG.normal(size=(N, WIDTH)).astype("f") for name in ("deep", "wide")}
PARAMS["dense"] = RNG.normal(size=N).astype("f")  # As long as a table, and none.
BATCH = make_batch(np.array([4, -1, 0, 2], np.int32))


def tables_of(loss, declared=None):
    function = lambda params, _, __, batch: (loss(params, batch), None)  # noqa: E731
    rows, own = [rows_of("id", N, declared, Record())], Vocabularies(["id"], [None])
    return checked_function(function, (PARAMS, None, None, BATCH), own, rows, ()).uses.tables[0]


def assert_proved_or_refused(names):
    loss, is_safe = composed(*names)
    try:
        tables = tables_of(loss)
    except ValueError as error:
        assert not is_safe, (names, error)
        assert any(x in str(error) for x in ("tables=", "from_keys", "no vocabulary maps")), names
        return
    assert tables == ["deep", "wide"] or (tables == ["deep"] and not is_safe), names
    loss = jax.jit(loss)
    for seed in range(3):
        rows = np.append(np.random.default_rng(seed).permutation(N - 1), -1).astype(np.int32)
        moved = {name: jnp.zeros((N, WIDTH)).at[rows].set(PARAMS[name]) for name in tables}
        found = loss(PARAMS | moved, BATCH | {"id": rows[BATCH["id"]]})
        np.testing.assert_allclose(found, loss(PARAMS, BATCH), atol=1e-5, err_msg=str(names))


@pytest.mark.parametrize("part", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in (1, 2, 3))])
def test_each_form_is_proved_or_refused(part):
    for names in forms.each_alone()[part::4]:
        assert_proved_or_refused(names)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.slow),
        *(pytest.param(i, marks=pytest.mark.exhaustive) for i in range(1, 20)),
    ],
)
def test_drawn_losses_are_proved_or_refused(seed):
    for names in forms.drawn(seed, 60):
        assert_proved_or_refused(names)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.slow),
        *(pytest.param(i, marks=pytest.mark.exhaustive) for i in range(1, 5)),
    ],
)
def test_in_a_trainer_a_reused_row_starts_afresh_or_the_loss_is_refused(seed):
    """All rows have been trained for other ids. The last step must not see that."""
    whole = {"centred", "softmax", "with the best", "in a softmax", "branched"}
    params = {name: np.full_like(x, 0.5) for name, x in PARAMS.items()}
    rates = {"tables": jaxkv.sgd(0.1), "dense": jaxkv.sgd(0.0)}
    optimizer = jaxkv.partition(rates, {"deep": "tables", "wide": "tables", "dense": "dense"})
    unknown_too = {
        "plus the last row",
        "cut short",
        "padded",
        "overwritten",
        "unless equal",
        "scanned",
    }
    for names in (x for x in forms.drawn(seed, 16) if (whole | unknown_too).isdisjoint(x)):
        loss, is_safe = composed(*names)
        options = {"vocabularies": {"id": jaxkv.Vocabulary(N)}, "devices": jax.devices()[:1]}
        trainer = jaxkv.Trainer(loss, optimizer, **options)
        try:
            state, fresh = trainer.step(trainer.init(params), make_batch([*"abcd"]))
        except ValueError:
            assert not is_safe, names
            continue
        for ids in "efgh", "ijkl":
            state, metrics = trainer.step(state, make_batch([*ids]))
        assert metrics["id/evicted"] == 4
        assert float(metrics["loss"]) == pytest.approx(float(fresh["loss"]), abs=1e-5), names


@pytest.mark.parametrize(
    "names",
    [("called back", "as it is", "indexed"), ("as they are", "as it is", "sparse")],
)
def test_named_tables_are_taken_on_trust(names):
    assert tables_of(composed(*names)[0], ["deep", "wide"]) == ["deep", "wide"]


@pytest.mark.parametrize(
    ("names", "declared", "words"),
    [
        (("plus one", "as it is", "indexed"), ["deep", "wide"], "plus a number"),
        (("as they are", "as it is", "clipped"), ["deep", "wide"], "clips -1 to 0"),
        (("the other column", "as it is", "indexed"), ["deep", "wide"], r"batch\['raw'\]"),
        (("remapped", "as it is", "indexed"), ["deep", "wide"], "constant array"),
        (("as they are", "as it is", "indexed"), ["deep"], "'wide'.*not among its tables"),
    ],
)
def test_what_is_proved_wrong_is_refused_even_with_named_tables(names, declared, words):
    with pytest.raises(ValueError, match=words):
        tables_of(composed(*names)[0], declared)


def negatives(params, batch):
    key = jax.random.fold_in(jax.random.key(0), batch["raw"][0])
    drawn = jax.random.randint(key, (4,), 0, batch["lengths"][0])
    others = drawn + (drawn >= batch["id"])
    return jnp.sum(
        params["deep"][batch["id"]] * params["deep"][others] * (drawn != batch["id"])[:, None]
    )


@pytest.mark.parametrize(
    "rest",
    [
        negatives,
        lambda p, b: p["dense"][jnp.argsort(b["id"])].sum() * p["dense"][b["raw"]].sum(),
        lambda p, b: jnp.sum(jnp.concatenate([x.ravel() for x in p.values()]) ** 2),
        lambda p, b: jnp.sum(p["deep"][:-1] ** 2) + p["deep"][-1, 0],
        lambda p, b: p["deep"][jax.random.categorical(KEY, p["deep"][:, 0])].sum(),
        lambda p, b: (p["deep"] * jax.random.bernoulli(KEY, 0.5, (N, 1)))[b["id"]].sum(),
        lambda p, b: p["deep"][jax.random.choice(KEY, forms.ORDER, (3,))].sum(),
        lambda p, b: jnp.sum(jnp.argmax(p["deep"][b["id"]] @ p["deep"].T, 1) == b["id"]),
        lambda p, b: jnp.sum(jnp.isin(b["id"], b["id"][:2])),
        lambda p, b: jax.debug.print("{}", b["id"]) or 0,
    ],
)
def test_other_work_makes_no_table_and_no_refusal(rest):
    assert tables_of(lambda p, b: p["deep"][b["id"]].sum() + rest(p, b)) == ["deep"]


@pytest.mark.parametrize(
    "rest",
    [
        lambda p, b: b["y"] @ p["deep"][:4, 0],
        lambda p, b: p["deep"][jnp.argmax(b["y"]), 0],
        lambda p, b: p["deep"][b["raw"] * jax.random.randint(KEY, (4,), 0, 2)].sum(),
    ],
)
def test_the_batch_may_not_pick_rows_by_its_places_or_through_a_draw(rest):
    with pytest.raises(ValueError, match="cannot prove"):
        tables_of(lambda p, b: p["deep"][b["id"]].sum() + rest(p, b))


def test_a_bias_beside_the_scores_of_all_rows_is_a_table():
    def loss(p, b):
        return jax.nn.logsumexp(p["deep"][b["id"]] @ p["deep"].T + p["dense"][None])

    assert tables_of(loss) == ["deep", "dense"]
