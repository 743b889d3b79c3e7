import pytest
from hypothesis import given
from hypothesis import strategies as st

from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import Heartbeat, MessageQueue
from liftmq.protocol.errors import MalformedError

tricky_text = st.text('{}":,\\01a ', max_size=10)


@given(st.dictionaries(st.integers(-5, 2**40), tricky_text, max_size=4))
def test_bare_integer_keys(table):
    data = fastjson.encode({"table": fastjson.bare_keys(table)})
    assert fastjson.decode(data, dict[str, dict[int, str]]) == {"table": table}


@given(
    st.dictionaries(
        st.builds(MessageQueue, tricky_text, st.integers(0, 9), tricky_text), st.integers(0, 9), max_size=3
    )
)
def test_object_keys(table):
    read = fastjson.decode(fastjson.encode(fastjson.bare_keys(table)), dict[str, int])
    assert {fastjson.decode_key(key, MessageQueue): value for key, value in read.items()} == table


def test_a_flat_map_with_bare_keys_is_not_taken_for_a_key():
    assert fastjson.decode(b'{"a":{0:"x"},"b":{1:2}}', dict) == {"a": {"0": "x"}, "b": {"1": 2}}


def test_keys_are_written_as_java_writes_them():
    table = {MessageQueue("a", 0, "T"): 7}
    assert fastjson.encode(fastjson.bare_keys(table)) == b'{{"brokerName":"a","queueId":0,"topic":"T"}:7}'


def test_the_cpp_clients_heartbeat():
    data = (
        b'{"clientID":"c","consumerDataSet":[{"groupName":"g","consumeType":1,"messageModel":0,'
        b'"consumeFromWhere":4,"subscriptionDataSet":[{"topic":"T","subString":"a","subVersion":"17"}]}]}'
    )
    (consumer,) = fastjson.decode(data, Heartbeat).consumer_data_set
    assert (consumer.message_model, consumer.consume_from_where) == (
        "BROADCASTING",
        "CONSUME_FROM_FIRST_OFFSET",
    )
    assert consumer.subscription_data_set[0].sub_version == 17


@given(st.text('{}[]":,\\01a ', max_size=40).map(str.encode) | st.binary(max_size=20))
def test_any_body_is_read_or_called_malformed(data):
    try:
        assert isinstance(fastjson.decode(data, dict), dict)
    except MalformedError:
        pass


@pytest.mark.parametrize("piece", [b"{", b'{"', b"1", b'"\\', b'{"a"', b'{"\\"', b"{1 "])
def test_a_long_hostile_body_is_refused(piece):
    with pytest.raises(MalformedError):
        fastjson.decode(piece * 200_000, Heartbeat)
