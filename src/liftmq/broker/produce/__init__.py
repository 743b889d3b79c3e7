"""Accepts messages from every front: checks them, drops resends, and appends them to the commit log.

Read `sending` first. When the sender gets its answer is for `core.ack_policy` to decide.
"""
