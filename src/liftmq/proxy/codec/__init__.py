"""RocketMQ's gRPC messages to and from liftmq's own values. Nothing here talks to a broker.

Read `wire.proto` first, then `decoder.py` for what a send becomes, and `encoder.py` for what a receive gets.
"""
