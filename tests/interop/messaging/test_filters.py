import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import EVERY, JAVA, message, texts, with_clients
from tests.interop.drivers import ClientError

ORDERS = {
    "small": {"cents": 50, "city": "杭州"},
    "large": {"cents": 900, "city": "Oslo", "gift": "true"},
    "fraction": {"cents": 99.5, "city": "Lima"},
    "bare": {},
}


@with_clients(*EVERY)
def test_tags_select_messages(client, line):
    # "Aa" and "BB" have the same Java hash.
    tags = ["Aa", "BB", None, "paid", *["other"] * 100, "Aa"]
    client.producer().send(*[message(line, f"{tag} {n}", tag=tag) for n, tag in enumerate(tags)])

    consumer = client.consumer(line, tags="paid || Aa")

    assert sorted(texts(consumer.wait_for(3))) == ["Aa 0", "Aa 104", "paid 3"]


@with_clients(*JAVA, pytest.param("go", marks=pytest.mark.liftmq_only), "ons")
def test_tags_in_any_script(client, line):
    client.producer().send(*[message(line, tag, tag=tag) for tag in ["退款", "已付", "🚚"]])
    assert sorted(texts(client.consumer(line, tags="已付||🚚").wait_for(2))) == ["已付", "🚚"]


def selected(client, line, expression):
    """All that the expression lets through ahead of a last message that always passes."""
    orders = [message(line, name, tag=name, properties=properties) for name, properties in ORDERS.items()]
    client.producer().send(*orders, message(line, "end", tag="end"))
    consumer = client.consumer(line, orderly=True, sql=f"({expression}) OR TAGS = 'end'")
    wait_until(lambda: "end" in texts(consumer.received()))
    return set(texts(consumer.received())) - {"end"}


@with_clients(*EVERY)
def test_sql_selects_by_properties(client, line):
    expression = "city = '杭州' OR (cents > 100.0 AND gift IS NOT NULL) OR TAGS = 'bare'"
    assert selected(client, line, expression) == {"small", "large", "bare"}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("cents BETWEEN 50.0 AND 99.5", {"small", "fraction"}),
        ("city IN ('Oslo', 'Lima') and TAGS <> 'large'", {"fraction"}),
        ("city NOT IN ('Oslo')", {"small", "fraction"}),
        ("NOT (cents > 100.0)", {"small", "fraction"}),  # unknown for "bare", and so is its negation
        ("gift = TRUE OR city IS NULL", {"large", "bare"}),
    ],
)
def test_sql_has_three_valued_logic(java, line, expression, expected):
    assert selected(java, line, expression) == expected


@with_clients(*JAVA)
def test_bad_sql_stops_a_consumer_from_starting(client, line):
    with pytest.raises(ClientError, match="CODE: 23"):
        client.consumer(line, sql="cents >> 3")
