"""What liftmq adds to RocketMQ's protocol: its own requests, header fields and name server keys.

Each file serves one feature. Read `pop` first.
"""
