"""`liftmq doctor`: checks the way that a message takes, hop by hop. Read command.py first.

Each hop adds its checks to the class of the hop before it: routes, agreement, brokers, group.
"""
