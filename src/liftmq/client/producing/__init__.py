"""The producer: from a call to `send` to the receipt. Read core.py first.

A message is encoded in outgoing.py, waits for others in batcher.py, and is sent and retried by sender.py.
aio.py and blocking.py are the public classes.
"""
