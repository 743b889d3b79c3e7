"""What the tests of timers and half messages share."""

from liftmq.protocol.codes import Request, Status


def set_calendar(rig, step_ms):
    """Step the calendar, and let no time pass."""
    rig.advance()
    rig.clock._start += step_ms
    rig.advance()


def recall(rig, sent, topic="orders"):
    return rig.client.call(Request.RECALL_MESSAGE, topic=topic, recallHandle=sent.fields["recallHandle"])


def checks(rig, after_ms=0):
    """What a producer that is online is asked once this much more time has passed."""
    rig.advance(after_ms)
    rig.client.heartbeat("p1", producer="producers")
    rig.advance()
    return rig.client.requests(Request.CHECK_TRANSACTION_STATE)


def delete_topic(client, topic):
    assert client.call(Request.DELETE_TOPIC_IN_BROKER, topic=topic).code == Status.SUCCESS
