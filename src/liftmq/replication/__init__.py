"""Copies a master's commit log to its slaves, and replaces a lost master through etcd.

Read `replica` first, and then its two sides, `master` and `slave`. These hold the rules and have no sockets.
`service` runs them on the event loop, with `link` (which speaks `wire`) and `repair`.

Failover is optional. `election` has its rules, and `failover` applies them, using `membership` (over `etcd`)
and `replica_state`.
"""
