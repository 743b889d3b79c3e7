"""Imports a store from Apache's broker, and leaves one that Apache's broker can open again.

Both brokers write the same commit log, so no ordinary message is copied. What differs is the state beside it.
`survey` reads Apache's state, `obstacles` refuses what would be lost, and `importing` appends the rest to the
log. `exporting` is the way back. Read `importing` first.
"""
