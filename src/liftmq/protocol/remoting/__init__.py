"""The Remoting protocol: frames, their headers and their signatures.

Read `command` first, then `frames`. `send_header` and `pull_header` are the fast path for sends and pulls.
"""
