"""The admin client. Read base.py first, and then reach.py for the rule that every change follows.

Each file adds the calls on one subject to the class of the file before it: base, reach, pins, topics, growth,
groups, messages, insight. aio.py names the result `Admin`, and blocking.py wraps that.
"""
