"""The JSON bodies of RocketMQ's requests and replies, as msgspec structs.

Read `fastjson` first, for how their JSON differs from the standard, then `common`.
"""
