import logging

from liftmq.cli.servers.logs import LineFormatter


def record():
    try:
        raise KeyError("topic")
    except KeyError as error:
        failure = (KeyError, error, error.__traceback__)
    return logging.LogRecord("x", logging.ERROR, "", 0, "client %s", ("订单\n\x1b[2J\u202e\x9b",), failure)


def test_an_event_is_one_line_of_text_with_no_traceback():
    line = LineFormatter(tracebacks=False).format(record())
    assert line.endswith(r" ERROR client 订单\n\x1b[2J\u202e\x9b (KeyError: 'topic')")


def test_tracebacks_on_request():
    assert "\n    Traceback" in LineFormatter(tracebacks=True).format(record())
