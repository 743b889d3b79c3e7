"""The consumer: from joining a group to committing an offset. Read core.py first, and then inbox.py.

pull/ and pop/ are the two ways to fill the inbox, and the application takes messages from it. aio.py and
blocking.py are the public classes.
"""
