"""The broker's state in a form that two recoveries of one log must agree on."""

from tests.faults.history import require


def state_of(broker):
    """Without what each start adds, or the offsets that ride on pulls, which may be ahead of the log."""
    offsets = [cursor for cursor in broker.offsets.all() if cursor.committed >= 0]
    books = sorted((book.desk.group, book.desk.topic, book.queue_id) for book in broker.leases.all())
    return {
        "topics": {name: (topic.config, topic.born) for name, topic in broker.topics.table.items()},
        "groups": dict(broker.groups.table),
        "queue ends": {
            queue.name: queue.end for topic in broker.topics.table.values() for queue in topic.queues()
        },
        "offsets": {_place(each): each.committed for each in offsets if each.group in ("readers", "leasers")},
        "resets": {_place(each): each.reset_at for each in offsets if each.reset_at},
        "locks": {_place(each): each.client_id for each in broker.locks.state()},
        "leases": {place: list(broker.leases.state_of(*place)) for place in books},
        "halves": {
            at: (half.group, half.queue_offset, half.checks)
            for at, half in broker.transactions.pending.items()
        },
    }


def _place(row):
    return row.group, row.topic, row.queue_id


def check_same(expected, found, when):
    for table, rows in expected.items():
        for key in sorted(rows.keys() | found[table].keys()):
            was, now = rows.get(key), found[table].get(key)
            require(was == now, when, "the", table, "differ at", key, ":", was, "became", now)
