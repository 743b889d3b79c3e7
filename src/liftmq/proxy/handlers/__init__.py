"""One handler for each gRPC method. `service.py`, a level up, has the table.

Read `sends.py` first, and then `receives.py`.
"""
