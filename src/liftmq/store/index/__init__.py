"""What finds records in the commit log: by queue offset, by key, and by due time.

Read `consume_queue.py` first. All of it is derived from the log. New entries wait in memory, a checkpoint
writes them out, and recovery makes again those that were lost.
"""
