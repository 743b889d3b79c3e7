"""What the broker's other parts build on. Nothing here imports them.

Read `journal` first: how state other than messages gets into the commit log. Then `ack_policy`, which decides
the answer to a write, and `jobs`, which spreads a long request over several turns.
"""
