"""Access rules, read in one go."""

from liftmq.acl.plain_acl import reading_rules


def read_rules(*paths):
    return next(filter(None, reading_rules(paths, lambda warning: None)))
