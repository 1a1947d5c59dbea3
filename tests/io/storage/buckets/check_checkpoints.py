"""A checkpoint in a bucket is what it is on a disk."""

import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.io.storage import DamagedCheckpointError
from tests.hosts import jobs

from .trees import INDEX, assert_no_leftovers, saved_step, tree_at

BATCHES = [np.array([n % 5, 3]) for n in range(6)]


def contents(server, key):
    return {name: server.get(f"{key}/{name}") for name in server.keys(key)}


@pytest.mark.parametrize("name", ["latest", "a b/%41%/#1?x=2&y+z/é😀\\|"], ids=["plain", "odd"])
def test_a_save_replaces_its_own_prefix_and_no_other(server, key, url, name):
    server.put(f"{key}/{name}2/{INDEX}", b"another's")
    jaxkv.save(f"{url}/{name}/", tree_at(1))
    jaxkv.save(Path(f"{url}/{name}"), tree_at(2))
    assert saved_step(f"{url}/{name}") == 2
    assert_no_leftovers(server, f"{key}/{name}")
    assert contents(server, f"{key}/{name}2") == {INDEX: b"another's"}


def test_arrays_of_any_kind_come_back(url):
    tree = [np.zeros((0, 3)), np.zeros(700, np.int8), jnp.arange(5, dtype=jnp.bfloat16), True]
    jaxkv.save(url, tree)
    for found, saved in zip(jaxkv.restore(url, like=tree), tree, strict=True):
        np.testing.assert_array_equal(found, saved, strict=True)


def test_an_export_is_one_object_that_loads(server, key, url, tmp_path):
    table = tree_at(1)["table"]
    jaxkv.export(f"{url}/", {"table": table})
    assert server.keys(key) == ["model.safetensors"]
    (tmp_path / "copy").write_bytes(server.get(f"{key}/model.safetensors"))
    for path in f"{url}/", tmp_path / "copy":
        np.testing.assert_array_equal(jaxkv.load(path).params()["table"], table)


def test_an_export_at_a_checkpoints_url_leaves_it_replaceable(url):
    jaxkv.save(url, tree_at(1))
    jaxkv.export(url, np.ones(2))
    jaxkv.save(url, tree_at(2))
    assert saved_step(url) == 2


def test_deltas_find_their_bases_in_the_bucket_and_a_server_keeps_no_copy(
    url, monkeypatch, tmp_path
):
    paths = [f"{url}/day 0", f"{url}/deltas/1?signature=secret", f"{url}/deltas/2"]
    for day, path in enumerate(paths):
        jaxkv.export(path, tree_at(day)["table"], since=paths[day - 1] if day else None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = jaxkv.load(paths[0]).updated(paths[1:])

    np.testing.assert_array_equal(model.params(), tree_at(2)["table"])
    assert len([*tmp_path.glob("jaxkv-downloads/*/*")]) == 1
    with pytest.raises(ValueError, match=r"deltas/1\?\.\.\. is repeated") as caught:
        model.updated(paths[1])
    assert "secret" not in str(caught.value)


def test_a_copy_between_a_disk_and_a_bucket_opens_and_is_replaced(server, key, url, tmp_path):
    jaxkv.save(tmp_path / "up", tree_at(1))
    for file in filter(Path.is_file, (tmp_path / "up").rglob("*")):
        server.put(f"{key}/{file.relative_to(tmp_path / 'up')}", file.read_bytes())
    assert saved_step(url) == 1
    jaxkv.save(url, tree_at(2))
    assert_no_leftovers(server, key)
    for name, content in contents(server, key).items():
        (file := tmp_path / "down" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    assert saved_step(tmp_path / "down") == 2


@pytest.mark.parametrize("name", ["/notes.txt", "/best/" + INDEX, "/" + INDEX, ""])
def test_a_prefix_that_holds_something_else_is_left_alone(server, key, url, name):
    server.put(f"{key}/run{name}", b"mine")
    with pytest.raises(FileExistsError, match="left alone"):
        jaxkv.save(f"{url}/run", tree_at(1))
    assert contents(server, key) == {f"run{name}": b"mine"}


def test_other_objects_beside_a_checkpoint_stay(server, key, url):
    jaxkv.save(url, tree_at(1))
    others = dict.fromkeys(["notes.txt", "jaxkv-data-0/a", f"jaxkv-data-{0:016x}"], b"mine")
    for name, content in others.items():
        server.put(f"{key}/{name}", content)
    jaxkv.save(url, tree_at(2))
    assert others.items() <= contents(server, key).items()


def test_damage_is_found_and_a_save_repairs_it(server, key, url):
    with pytest.raises(FileNotFoundError, match="no jaxkv checkpoint"):
        saved_step(url)
    jaxkv.save(url, tree_at(1))
    whole = contents(server, key)
    piece, other = (name for name in whole if "/1/c" in name)
    good = whole[piece]
    flipped = bytes([good[0] ^ 1]) + good[1:]
    changes = [(piece, x) for x in (None, b"", good[:-1], good + b"x", flipped, whole[other])]
    for name, content in [*changes, (INDEX, whole[INDEX][:-9])]:
        server.put(f"{key}/{piece}", good)
        if content is None:
            server.delete(f"{key}/{name}")
        else:
            server.put(f"{key}/{name}", content)
        with pytest.raises(DamagedCheckpointError, match=f"at {url} is damaged"):
            saved_step(url)
    jaxkv.save(url, tree_at(2))
    assert saved_step(url) == 2
    assert_no_leftovers(server, key)


@pytest.fixture(scope="module")
def trainer():
    return jaxkv.Trainer(lambda table, ids: jnp.sum((table[ids] - 1) ** 2), jaxkv.sgd(0.1))


def fit(trainer, url, batches=BATCHES, **options):
    stopping = jaxkv.EarlyStopping(best=options.pop("best", f"{url}/best"))
    tasks = {"evaluate": lambda state: abs(int(state.step) - 3), "evaluate_every": 3}
    tasks |= {"checkpoint": f"{url}/latest", "checkpoint_every": 4, "callbacks": [stopping]}
    state = trainer.init(jnp.zeros((5, 2)))
    return trainer.fit(state, batches, progress=False, **tasks, **options)[0]


def test_fit_resumes_keeps_its_best_and_refuses_other_runs(server, key, url, trainer, caplog):
    def crashing():
        yield from BATCHES[:5]
        raise KeyError

    with pytest.raises(KeyError):
        fit(trainer, url, crashing(), resume=True)
    resumed = fit(trainer, url, resume=True)
    assert f"Resuming from {url}/latest, after batch" in caplog.text
    plain, _ = trainer.fit(trainer.init(jnp.zeros((5, 2))), BATCHES, progress=False)
    np.testing.assert_array_equal(trainer.params(resumed), trainer.params(plain))
    assert jaxkv.restore(f"{url}/best", like={"step": 0}, partial=True) == {"step": 3}

    with pytest.raises(ValueError, match="is of another run"):
        fit(trainer, url)
    with pytest.raises(ValueError, match="would replace or hold"):
        fit(trainer, url, best=f"{url}/latest/best")
    server.delete(f"{key}/latest/{INDEX}")
    with pytest.raises(DamagedCheckpointError, match=f"{INDEX} is missing"):
        fit(trainer, url, resume=True)


def test_fit_does_not_take_a_missing_bucket_for_a_new_run(server, trainer):
    batches = iter(BATCHES)
    with pytest.raises(OSError, match="has no bucket 'missing'"):
        fit(trainer, f"{server.scheme}://missing/run", batches, resume=True)
    assert len(list(batches)) == len(BATCHES)


@pytest.mark.slow
def test_workers_save_restore_and_resume_together(server, key, url):
    command = jobs.launcher(2, Path(__file__).with_name("worker.py"), url)
    done = subprocess.run(
        command, env=jobs.environment(), capture_output=True, text=True, timeout=jobs.SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = jaxkv.restore(f"{url}/fit", like={"params": np.zeros((300, 2), "f")}, partial=True)
    np.testing.assert_array_equal(found["params"][:, 0], [-1] * 8 + [0] * 292)
    assert_no_leftovers(server, f"{key}/fit")
    assert jaxkv.restore(f"{url}/overtaken", like=0) == 7
    assert_no_leftovers(server, f"{key}/overtaken")
    assert not [name for name in server.keys(key) if name.startswith("of-") and "/c" in name]
