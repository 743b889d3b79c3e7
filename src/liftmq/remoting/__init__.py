"""The TCP front, which speaks RocketMQ's Remoting protocol. It translates requests and decides nothing.

Read `connection` first, and then `front`, which passes each request through `guard` to its handler.
`broker_requests` is the table of a broker's handlers, which are in `handlers/` and `admin/`.
"""
