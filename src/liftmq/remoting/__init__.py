"""The TCP front, which speaks RocketMQ's Remoting protocol. It translates requests for the broker, and
has only those rules that concern Remoting's clients alone.

Read `connection` first, and then `front`, which passes each request through `guard` to its handler.
`broker_requests` is the table of a broker's handlers, which are in `handlers/` and `admin/`.
"""
