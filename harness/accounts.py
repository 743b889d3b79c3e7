"""The sample access rules, for tests that turn access control on."""

from pathlib import Path

PLAIN_ACL = Path(__file__).with_name("plain_acl.yml")
