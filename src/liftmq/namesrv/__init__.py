"""The name server, which tells clients which brokers are alive and which topics they hold.

Read `name_server` first. The requests are in `remoting.handlers.namesrv`, and the broker's side is
`cluster.registrar`.
"""
