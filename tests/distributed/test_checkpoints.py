"""Workers and servers grow a hashed table, and workers end alike when saves overlap."""

import pytest

from tests.hosts.jobs import Job
from tests.hosts.model import assert_close
from tests.hosts.scenarios.checkpoints import assert_repeats

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    names = "grown_on_hosts", "overlaps", "shared_evenly", "any_sharding", "exported_from_hosts"
    return Job(tmp_path_factory.mktemp("pair"), 2, "checkpoints", *names, devices=2)


def test_a_table_that_is_split_over_workers_repeats(pair):
    for unbroken, grown in pair.results("grown_on_hosts"):
        assert_repeats(grown, unbroken, 3)


def test_a_table_on_servers_is_exported_and_repeats(tmp_path):
    job = Job(tmp_path, 1, "checkpoints", "grown_on_servers", "exported_from_servers")
    assert_close(*job.result("exported_from_servers", 0))
    for unbroken, grown in job.result("grown_on_servers", 0):
        assert_repeats(grown, unbroken, 3)


def test_each_worker_writes_and_reads_half_of_a_sharded_table(pair):
    for written, read, _ in pair.results("shared_evenly"):
        assert 0.49 < written < 0.55 and 0.49 < read < 0.55


def test_all_workers_hear_of_damage_that_one_has_found(pair):
    for *_, failure in pair.results("shared_evenly"):
        assert "DamagedCheckpointError" in failure and "['params']" in failure


def test_arrays_move_between_any_shardings_and_local_ones_are_rank_0s(pair):
    assert pair.results("any_sharding") == [[True] * 5] * 2


def test_an_export_has_the_rows_of_all_workers_up_to_date(pair):
    for found, expected in pair.results("exported_from_hosts"):
        assert_close(found, expected)


def test_all_workers_return_from_a_save_that_was_overtaken(pair):
    for found, _, _ in pair.results("overlaps"):
        assert list(found.values()) == [("no error", [2], 2)] * 4


def test_all_workers_fail_a_save_whose_files_were_deleted(pair):
    for _, (ending, step), _ in pair.results("overlaps"):
        assert "its unfinished files were deleted" in ending
        assert step == [2]


def test_all_workers_restore_the_checkpoint_that_replaced_theirs(pair):
    assert [step for _, _, step in pair.results("overlaps")] == [[2], [2]]
