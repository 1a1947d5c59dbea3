"""Saves that overlap or are killed leave a whole checkpoint, and later ones delete the rest."""

import contextlib
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from werkzeug import Response

from jaxkv import save
from jaxkv.io.storage import locate
from tests.hosts import jobs

from . import trees
from .trees import INDEX, assert_no_leftovers, saved_step, tree_at


@pytest.fixture
def start():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@contextlib.contextmanager
def saver(url, *steps):
    command = [sys.executable, trees.__file__, url, *map(str, steps)]
    with subprocess.Popen(command, env=jobs.environment()) as process:
        try:
            yield process
        finally:
            process.kill()


def requests_of(server, call):
    requests = []
    with server.gated(lambda request, serve: requests.append(request) or serve()):
        call()
    return requests


def nth(number):
    count = itertools.count()
    return lambda request: next(count) == number


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False])
def test_a_save_may_stop_for_another_at_any_request(server, key, url, start, is_first):
    def prepared(name):
        if not is_first:
            save(f"{url}/{name}", tree_at(0))
        return f"{url}/{name}"

    path = prepared("counted")
    requests = requests_of(server, lambda: save(path, tree_at(1)))
    first_piece = [server.writes(x, "/0/c") for x in requests].index(True)
    for number in range(len(requests)):
        path = prepared(number)
        with server.holding(nth(number)) as arrival:
            stopped = start(save, path, tree_at(1))
            arrival()
            save(path, tree_at(2))
            assert saved_step(path) == 2
        stopped.result()
        assert saved_step(path) in ([2] if number >= first_piece else [1, 2])
        assert_no_leftovers(server, f"{key}/{number}")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_save_that_began_later_stays_whichever_commits_first(server, key, url, start, order):
    save(url, tree_at(0))
    holds, saves = [contextlib.ExitStack(), contextlib.ExitStack()], []
    with holds[0], holds[1]:
        for step, hold in enumerate(holds, 1):
            arrival = hold.enter_context(server.holding(lambda x: server.writes(x, INDEX)))
            saves.append(start(save, url, tree_at(step)))
            arrival()
        for number in order:
            holds[number].close()
            saves[number].result()
            assert saved_step(url) == max(order[0], number) + 1
    assert_no_leftovers(server, key)


def test_a_commit_whose_answer_is_lost_keeps_its_data(server, key, url):
    save(url, tree_at(0))
    answers = [Response(status=503)]

    def lose(request, serve):
        response = serve()
        return answers.pop() if answers and server.writes(request, INDEX) else response

    with server.gated(lose):
        save(url, tree_at(1))
    assert not answers and saved_step(url) == 1
    assert_no_leftovers(server, key)

    answers.append(Response(status=403))
    with server.gated(lose), pytest.raises(OSError, match="HTTP 403"):
        save(url, tree_at(2))
    assert saved_step(url) == 2


@pytest.mark.parametrize("ending", [".draft", "/0/c"])
def test_a_save_whose_files_are_deleted_by_hand_does_not_commit(server, key, url, start, ending):
    save(url, tree_at(0))
    old = set(server.keys(key))
    with server.holding(lambda request: server.writes(request, "/1/c.1.0")) as arrival:
        saving = start(save, url, tree_at(1))
        arrival()
        while not (new := [x for x in set(server.keys(key)) - old if x.endswith(ending)]):
            assert not saving.done()
        server.delete(f"{key}/{new[0]}")
    with pytest.raises(OSError, match=r"deleted, by hand|is missing"):
        saving.result()
    assert saved_step(url) == 0


def test_a_restore_that_a_save_overlaps_reads_the_new_checkpoint(server, url, start):
    save(url, tree_at(1))
    with server.holding(lambda request: request.path.endswith("/1/c.1.0")) as arrival:
        reading = start(saved_step, url)
        arrival()
        save(url, tree_at(2))
    assert reading.result() == 2


@pytest.mark.slow
def test_a_process_may_be_killed_at_any_stage(server, key, url):
    def kill(step, matches, meanwhile=lambda: None):
        """The request that is held up takes effect after the process's death."""
        with server.holding(matches) as arrival, saver(url, step) as process:
            arrival()
            process.kill()
            process.wait()
            meanwhile()

    kill(1, lambda request: server.writes(request, "/1/c.1.0"))
    assert server.keys(key) and not locate(url).has_checkpoint()
    kill(2, lambda request: request.method == "DELETE" and "/c" in request.path)
    assert saved_step(url) == 2
    kill(3, lambda request: server.writes(request, "/1/c.1.0"))
    assert saved_step(url) == 2
    kill(4, lambda request: server.writes(request, INDEX))
    assert saved_step(url) == 4
    kill(5, lambda request: server.writes(request, INDEX), lambda: save(url, tree_at(6)))
    assert saved_step(url) == 6
    assert_no_leftovers(server, key)


@pytest.mark.slow
def test_processes_that_save_at_once_never_show_a_broken_checkpoint(server, key, url):
    save(url, tree_at(0))
    seen = set()
    with contextlib.ExitStack() as stack:
        savers = [stack.enter_context(saver(url, *range(n, n + 8))) for n in (10, 20, 30)]
        while any(process.poll() is None for process in savers):
            seen.add(saved_step(url))
        assert [process.returncode for process in savers] == [0, 0, 0]
    assert len(seen) > 1 and saved_step(url) in (17, 27, 37)
    assert_no_leftovers(server, key)
