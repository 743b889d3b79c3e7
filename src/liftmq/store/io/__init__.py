"""What the rest of the store stands on: the disk, worker threads, paths, the lock and small file formats.

Read `disk.py` first, and then `workers.py`. Both are passed in, so tests can cut the power at any write.
"""
