"""Handlers of what clients, proxies and other servers ask in their daily work. Read `sends` first.

A handler returns its reply, or returns None and answers through the connection. It refuses by raising
`Refusal`. A new request needs a handler, and an entry in `remoting.guard`, which denies unknown requests.
"""
