"""From broker.conf to typed settings. Read settings.py first: it lists the keys, with kinds and defaults.

load.py is the way in. It gathers text entries from each source (entries.py, jvm.py, proxy_file.py), parses
them (values.py), and checks them against each other (checks.py).
"""
