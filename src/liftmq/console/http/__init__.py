"""Serving HTTP safely, with no knowledge of the endpoints. Read gate.py first."""
