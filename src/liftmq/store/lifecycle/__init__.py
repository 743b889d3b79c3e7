"""A store over time: opening and recovery, checkpoints, retention, and closing.

Read `store_lifecycle.py` first, which runs the rest, and then `checkpoints.py` and `recovery.py`.
`state_machine.py` is all that they ask of the broker.
"""
