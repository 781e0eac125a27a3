"""The pacer's rules, on a clock that the test moves."""

from triton_tally.generate.pacer import Pacer


def pacer_with(streams, *, rests=False):
    """Each stream's first response took 1 ms, and each has tokens waiting."""
    pacer = Pacer(rests=rests)
    for key in range(streams):
        pacer.sent(key, 0)
        pacer.acknowledged(key, 0.001)
        pacer.offer(key)
    return pacer


def take_turn(pacer, now):
    if (key := pacer.next_turn(now)) is not None:
        pacer.sent(key, now)
        pacer.offer(key)
    return key


def test_turns_follow_the_acks_and_go_round():
    pacer = pacer_with(3)
    for expected in (0, 1, 2, 0):
        assert [take_turn(pacer, 1), take_turn(pacer, 1)] == [expected, None]
        pacer.acknowledged(expected, 1.001)


def test_a_long_queue_starves_no_stream_and_takes_one_response_of_each():
    pacer = pacer_with(3)
    assert [take_turn(pacer, now) for now in (1, 1.007, 1.009, 1.02, 9)] == [0, None, 1, 2, None]


def test_streams_rest_beside_an_engine_on_the_cpu():
    for streams, early, late in ((1, 0.03, 0.05), (2, 0.07, 0.09), (50, 0.11, 0.13)):
        pacer = pacer_with(streams, rests=True)
        assert [take_turn(pacer, early), take_turn(pacer, late)] == [None, 0]
