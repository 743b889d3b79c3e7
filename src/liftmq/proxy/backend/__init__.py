"""The proxy's view of the cluster: links to brokers, what it knows of topics, groups and clients, and the
work that goes on between calls.

Read `links.py` first, for all that a proxy asks of a broker, and then `brokers.py`, which finds the masters.
"""
