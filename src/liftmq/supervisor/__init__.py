"""Runs one broker as several processes, its *workers*, so that it can use more than one core.

Each worker is a whole broker with a name, a port and a store of its own, which `config.workers` derives. The
supervisor holds what they have in common: the gRPC port, the console and the metrics. No message passes
through it. Read `supervisor` first, then `process`, which keeps one worker alive, and `worker`, which is the
other end. How topics and groups span the workers is in `broker.metadata.spanning`.
"""
