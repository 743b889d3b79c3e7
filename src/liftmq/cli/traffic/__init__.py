"""Commands that send and consume messages. Read send.py first."""
