"""Batching, aborts, failures and shutdown."""

import socket
import tempfile
import threading
import time

import pytest

from tests.trtllm.support import PROMPT, Running, build, wait_until
from triton_tally.engines.trtllm import calls, guide
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling
from triton_tally.protocol.errors import InvalidRequest, RequestError, TallyError, Unavailable

STEERED = Sampling(repetition_penalty=1.5)
GUIDED = EngineRequest(PROMPT, 9, sampling=Sampling(guide=Guide("regex", "a+")))


@pytest.fixture(scope="module")
def directory(variant, byte_model, tmp_path_factory):
    return build(byte_model, tmp_path_factory.mktemp("engine"))


def test_requests_overlap_and_do_not_mix(running):
    requests = [EngineRequest([token], 30, sampling=way) for token in (5, 6, 7) for way in (Sampling(), STEERED)]
    with running.slowed():
        keys = [running.submit(request) for request in requests]
        wait_until(running.updates[keys[-1]].qsize)
    together = [running.collect(key).ids for key in keys]
    assert running.executor.largest_batch == len(requests)
    assert together == [running.run(request).ids for request in requests]


@pytest.mark.parametrize("sampling", [Sampling(), STEERED])
def test_abort_reaches_the_library(running, sampling):
    with running.slowed():
        key = running.submit(EngineRequest(PROMPT, 240, sampling=sampling))
        running.updates[key].get(timeout=10)
        sequence = running.executor.sequences[-1]
        running.engine.abort(key)
        wait_until(lambda: sequence.done and not running.engine._requests)
    assert len(sequence.tokens) < 240
    assert not any(update.finished or update.error for update in running.updates[key].queue)


def test_an_abort_that_the_library_never_answers_holds_nothing_up(directory, monkeypatch):
    monkeypatch.setattr(calls, "_ABORT_SECONDS", 0.3)
    with Running(directory, max_batch_size=1) as running, running.slowed():
        assert running.engine.batch_size == 1
        first, queued = (running.submit(EngineRequest(PROMPT, 240, sampling=STEERED)) for _ in range(2))
        wait_until(lambda: running.updates[first].qsize() and len(running.executor.sequences) == 2)
        running.engine.abort(queued)
        running.engine.abort(first)
        assert running.run(EngineRequest(PROMPT, 0, prompt_log_probs=True)).prompt_scores
        wait_until(lambda: not running.engine._requests)


def test_the_librarys_error_ends_one_request(running):
    neighbour = running.submit(EngineRequest(PROMPT, 30))
    with pytest.raises(RequestError, match="a token id is out of range"):
        running.run(EngineRequest([10**6], 3))
    assert len(running.collect(neighbour).ids) == 30 and running.engine.failure() is None


def test_tokens_that_the_sampler_did_not_pick_are_an_error(running, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULT", "processors")
    with pytest.raises(RequestError, match="did not return the token"):
        running.run(EngineRequest(PROMPT, 3, sampling=STEERED))


def test_others_stream_while_a_guide_compiles(running, monkeypatch):
    release, prepare = threading.Event(), guide.prepare
    monkeypatch.setattr(guide, "prepare", lambda *arguments: release.wait(10) and prepare(*arguments))
    slow = running.submit(GUIDED)
    assert len(running.run(EngineRequest(PROMPT, 3, sampling=STEERED)).ids) == 3
    release.set()
    assert running.collect(slow).error is None


def test_a_guide_that_compiles_too_slowly_is_refused(running, monkeypatch):
    monkeypatch.setattr(running.engine._shared, "max_guide_seconds", 1e-6)
    with pytest.raises(InvalidRequest, match="must compile within"):
        running.run(GUIDED)


def test_a_guide_whose_masks_hold_up_the_batch_is_ended(running, monkeypatch):
    allowed = guide.GuideMatcher.allowed
    monkeypatch.setattr(guide.GuideMatcher, "allowed", lambda self: (allowed(self), setattr(self, "seconds", 2))[0])
    result = running.collect(running.submit(GUIDED))
    assert len(result.ids) == 2 and "hold up the batch for at most 5 s" in str(result.error)


def test_workers_compile_a_slow_guide_outside_their_loop(running, monkeypatch):
    threads, compile_grammar = [], guide.compile_grammar

    def slowly(grammar):
        threads.append(threading.current_thread().name)
        time.sleep(0.05)
        return compile_grammar(grammar)

    monkeypatch.setattr(guide, "compile_grammar", slowly)
    running.run(GUIDED)
    assert threads[1:] == ["guide", "standin"], "the loop was to find it compiled"


@pytest.mark.parametrize(("fault", "cause"), [("start", "CUDA out of memory"), ("generate", "kernel is missing")])
def test_a_failed_start_raises_its_cause_and_leaves_no_thread(directory, monkeypatch, fault, cause):
    monkeypatch.setenv("STANDIN_FAULT", fault)
    before = set(threading.enumerate())
    with pytest.raises(TallyError, match=cause):
        Running(directory)
    assert set(threading.enumerate()) <= before


def test_dead_workers_end_open_and_later_requests(directory):
    with Running(directory) as running, running.slowed():
        key = running.submit(EngineRequest(PROMPT, 240))
        running.updates[key].get(timeout=10)
        running.executor.shutdown()
        assert isinstance(running.collect(key).error, Unavailable)
        assert "stopped" in running.engine.failure()
        with pytest.raises(Unavailable):
            running.run(EngineRequest(PROMPT, 1))


def test_only_live_servers_keep_their_ledgers(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / f"tally-ledgers-{socket.gethostname()}-killed").mkdir()
    with Running(directory) as first, Running(directory):
        assert len(list(tmp_path.glob("tally-ledgers-*"))) == 2
        first.run(EngineRequest(PROMPT, 2, sampling=STEERED))
        wait_until(lambda: not list(tmp_path.glob("tally-ledgers-*/*")))
        first.submit(EngineRequest(PROMPT, 240, sampling=STEERED))
    assert not list(tmp_path.glob("tally-ledgers-*")) and not first.executor.alive
