"""Hands messages to consumers, in two ways. Read pulls.py first.

With *pull*, a consumer has whole queues to itself and keeps its own position in each. With *pop* (the pop/
folder), consumers share queues message by message, and the broker keeps track of each message.

Four numbers are easily confused:

    log offset       where a record lies in the commit log, in bytes. It also serves as a clock: "when" a
                     topic was made or a group was reset is the log's end at that moment
    queue offset     the number of a message in its consume queue
    position         the queue offset that one consumer pulls next. It lives in the client
    consumer offset  the queue offset that a group has committed: all before it is finished. It lives in
                     the broker (metadata/offsets.py), and a consumer that takes a queue over starts there

long_polling.py holds pulls and pops that find nothing. resets.py moves a group's consumer offsets, and
positions.py catches the consumers whose positions that, or a loss of history, has made stale.
"""
