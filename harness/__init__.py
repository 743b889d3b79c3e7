"""What tests/ and bench/ share: ways to run a broker and to talk to it. It imports neither of them.

- `inprocess`: the real broker with no sockets or threads, on a clock that the test moves.
- `servers`: liftmq, Apache RocketMQ and etcd as real processes on loopback.
- `wire`: clients and proxies on real sockets.
- `insides` and `write_stores`: all that the tests of releases need from a build's private code.
"""
