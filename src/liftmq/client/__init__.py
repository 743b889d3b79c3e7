"""The SDK: producers, consumers and the admin client. Nothing here imports server code.

Read session.py first: it is what a producer and a consumer share. Then follow a message through producing/
and consuming/. Each client is written once, for asyncio, and runner.py makes the blocking one from it.
Applications import from `liftmq` or `liftmq.aio`, and find the admin client's results in admin_types.py and
admin_growth.py.
"""
