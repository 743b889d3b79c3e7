"""gRPC over HTTP/2, with no knowledge of RocketMQ's messages.

Read `call.py` first: a `Call` is all that a handler sees. `front.py` makes calls out of what a connection
reads, and `http2.py` owns the socket, the output and the bounds on memory.
"""
