"""The commit log: every record of every topic, in the order in which it was appended.

Read `commit_log.py` first. `scanner.py` and `tail.py` find and prepare the log's end after a crash.
"""
