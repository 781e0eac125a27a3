"""The one queue that all work around generation goes through."""

import gc
import threading
import weakref
from concurrent.futures import CancelledError

import pytest

from tests.harness import wait_for
from triton_tally.protocol.errors import Cancelled, DeadlineExceeded, Overloaded
from triton_tally.runtime.tasks import Deadline, Pool, Task, TaskQueue, checkpoint, when_ended


def queue_of(names, places=1, capacity=4096, size=0):
    """Each name starts with its account's letter."""
    queue, tasks = TaskQueue(places, capacity, Overloaded), {name: Task(name[0], size, name) for name in names}
    for name, task in tasks.items():
        queue.put(task, name)
    return queue, tasks


def work_off(queue):
    names = []
    while turn := queue.take():
        names.append(turn[1])
        queue.release(turn[0])
    return names


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_accounts_take_turns_however_much_each_has_sent(size):
    queue, _ = queue_of(["a1", "a2", "a3", "a4", "b1", "b2", "c1"], capacity=1 << 30, size=size)
    assert work_off(queue) == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


def test_the_last_place_is_kept_for_an_account_that_has_none():
    queue, _ = queue_of(["a1", "a2", "a3"], places=3)
    assert [queue.take()[1], queue.take()[1], queue.take()] == ["a1", "a2", None]
    queue.put(Task("b"), "b1")
    assert queue.take()[1] == "b1"


def test_a_small_task_passes_a_large_one():
    queue = TaskQueue(1, 1 << 30, Overloaded)
    for size in (1 << 20, 10):
        queue.put(Task("a", size), size)
    assert work_off(queue) == [10, 1 << 20]


def test_an_account_cannot_fill_the_queue_and_gets_its_room_back():
    queue, tasks = queue_of([f"a{number}" for number in range(20)], capacity=18)
    assert sum(not task.done() for task in tasks.values()) == 16
    assert isinstance(tasks["a19"].exception(), Overloaded)
    queue.put(other := Task("b", 2), "b")
    queue.put(too_large := Task("c", 1), "c")
    assert (other.done(), too_large.done()) == (False, True)
    assert len(work_off(queue)) == 17
    queue.put(whole := Task("a", 18), "a")
    assert not whole.done()


def test_a_cancelled_task_never_starts_even_if_it_comes_after_its_cancellation():
    queue, tasks = queue_of(["a1", "a2", "a3"])
    tasks["a1"].cancel()
    queue.cancel("a2", error := Cancelled("gone"))
    queue.put(late := Task("a", group="a2"), "late")
    assert work_off(queue) == ["a3"]
    assert tasks["a2"].exception() is late.exception() is error


def test_a_deadline_ends_waiting_and_running_tasks_and_stops_their_work():
    pool, stopped, stops = Pool("test", 1, 4096, Overloaded), threading.Event(), []

    def endless():
        when_ended(stopped.set)
        stopped.wait(60)
        with pytest.raises(CancelledError) as caught:
            checkpoint()
        stops.append(caught)

    running = pool.submit(Task("a", deadline=Deadline(0.3, DeadlineExceeded.after)), endless)
    waiting = pool.submit(Task("a", deadline=Deadline(0.01, DeadlineExceeded.after)), lambda: stops.append("ran"))
    assert [type(task.exception(60)) for task in (waiting, running)] == [DeadlineExceeded] * 2
    assert pool.submit(Task("a"), lambda: len(stops)).result(60) == 1


def test_a_failed_task_frees_its_input_without_the_garbage_collector():
    pool, given = Pool("test", 1, 4096, Overloaded), threading.Event()
    alive = weakref.ref(given)
    gc.disable()
    try:
        assert pool.submit(Task("a"), lambda given=given: given.missing).exception(60)
        del given
        wait_for(lambda: alive() is None, 5)
    finally:
        gc.enable()
