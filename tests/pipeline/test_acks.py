"""The acks, over their real sockets."""

from triton_tally.protocol.acks import AckReceiver, AckSender, AckStatus


def test_the_latest_confirmation_arrives_even_if_the_senders_queue_was_full():
    """Without it, postprocessing holds the last responses of a burst for half a second."""
    receiver, sender = AckReceiver(), AckSender()
    for _ in range(1000):
        sender.send(ack_id := receiver.new_ack_id(), AckStatus.FINISHED)
        (ack,) = receiver.received()
        receiver.confirm(ack)
    assert ack_id not in list(iter(lambda: sender.next_confirmation(0), None))
    assert not list(receiver.received())
    assert sender.next_confirmation(0) == ack_id
