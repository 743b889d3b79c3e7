"""The gRPC proxy that RocketMQ's 5.x SDKs talk to, over the broker in this process and over remote ones.

Read `service.py` first: it wires the parts and lists the methods. Imports point down this list:

    handlers/   what each method does
    backend/    links to brokers, and what the proxy knows of topics, groups and clients
    codec/      protobuf messages to and from liftmq's values
    grpc/       calls over HTTP/2

A proxy keeps nothing that another would need, so a client may go on at any of them.
"""
