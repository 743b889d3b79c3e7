"""Consuming by pop, which the SDK calls `lease=`. Read core.py first.

Members share every queue. The broker hides a popped message for its invisible time, and delivers it again
unless it is acked by then.
"""
