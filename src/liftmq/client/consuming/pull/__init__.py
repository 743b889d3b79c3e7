"""Consuming by pull: each queue belongs to one member, which commits its offset. Read reader.py first."""
