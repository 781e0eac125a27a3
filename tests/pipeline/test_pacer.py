"""The pacer's rules, on a clock that the test moves."""

from triton_tally.generate.delivery.pacer import Pacer


def pacer_with(streams, *, shares_cpu=False):
    """Each stream's first response took 1 ms, and each has tokens waiting."""
    pacer = Pacer(shares_cpu=shares_cpu)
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


def turns(pacer, now):
    return list(iter(lambda: take_turn(pacer, now), None))


def test_turns_fill_the_window_follow_the_acks_and_go_round():
    pacer = pacer_with(10)
    assert turns(pacer, 1) == list(range(8))
    for acknowledged, expected in ((0, 8), (1, 9), (2, 0)):
        pacer.acknowledged(acknowledged, 1.001)
        assert turns(pacer, 1.001) == [expected]


def test_a_crowd_of_first_responses_starves_no_stream_and_the_queue_takes_one_response_of_each():
    pacer = pacer_with(3)
    for key in range(10, 30):
        pacer.sent(key, 1)
    assert [turns(pacer, now) for now in (1, 1.015, 1.017, 1.04, 9)] == [[0], [], [1], [2], []]


def test_a_last_response_keeps_its_place_in_line_and_waits_for_no_step():
    pacer = pacer_with(10)
    pacer.offer(9, finished=True)
    assert 9 not in turns(pacer, 1)
    pacer = pacer_with(2, shares_cpu=True)
    pacer.stepped()
    assert turns(pacer, 0.002) == [0]
    pacer.offer(1, finished=True)
    assert turns(pacer, 0.002) == [1]


def test_beside_an_engine_on_the_cpu_each_step_earns_a_turn_for_every_eight_streams():
    for streams, expected in ((1, [0]), (8, [0]), (20, [0, 1, 2])):
        pacer = pacer_with(streams, shares_cpu=True)
        pacer.stepped()
        assert turns(pacer, 0.002) == expected
