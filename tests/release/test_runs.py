"""A script that 81e6be5 began goes on, though its checkpoints record no run and no batches."""

import shutil

import numpy as np
import pytest

import jaxkv
from tests.release.runs import PARAMS, make_trainer, script


@pytest.fixture
def folder(stored, tmp_path):
    return shutil.copytree(stored / "81e6be5" / "runs", tmp_path / "runs")


@pytest.fixture(scope="module")
def trainer():
    return make_trainer()


@pytest.mark.parametrize("name", ["killed", "finished"])
def test_it_is_resumed_with_its_rate_and_its_best(trainer, folder, name):
    for _ in range(2):
        assert trainer.params(script(trainer, folder / name)).tolist() == [1] * 12
    assert jaxkv.restore(folder / name / "best", {"step": 0}, partial=True)["step"] == 10


def test_its_best_is_kept_from_a_new_call_that_cannot_compare_with_it(trainer, folder):
    state = jaxkv.restore(folder / "finished" / "last", trainer.template(PARAMS))
    stopping = jaxkv.EarlyStopping(best=folder / "finished" / "best")
    with pytest.raises(ValueError, match="an earlier release"):
        trainer.fit(state, [np.array([0])], evaluate=id, callbacks=[stopping])


@pytest.mark.parametrize("resume", [False, True])
def test_only_a_state_that_came_of_it_replaces_it(trainer, folder, resume):
    path, today = folder / "finished" / "last", [np.array([index]) for index in range(4, 12)]
    restored = lambda path: jaxkv.restore(path, trainer.template(PARAMS))  # noqa: E731
    for other in trainer.init(PARAMS), restored(folder / "killed" / "last"):
        with pytest.raises(ValueError, match="of another run or an earlier release"):
            trainer.fit(other, today, checkpoint=path)

    trainer.fit(restored(path), today, checkpoint=path, resume=resume, progress=False)

    assert trainer.params(restored(path)).tolist() == [1] * 12
