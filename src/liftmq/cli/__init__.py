"""The `liftmq` command. Read main.py first: it lists the commands, and imports only the one that is run.

A command is a typed function whose docstring is its help. servers/ runs servers, admin/ and traffic/ are
clients of a cluster, and doctor/ finds faults. rocketmq.py stands in for Apache's scripts.
"""
