"""What a queue means, with no sockets: topics, groups, sends, pulls, pops, timers and transactions.

Read `turn` first: it says when a write is acknowledged. Then `state`, which says how all state follows from
the commit log. `broker` builds the parts and lists what `tick` runs. Each folder holds one concern.

One thread owns everything here, so nothing takes a lock and no call may block for long.
"""
