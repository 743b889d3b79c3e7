"""Access control, from RocketMQ's plain_acl.yml: who a caller is, and what it may do.

Read `rules` first: accounts and their rights. `control` keeps the rules in step with their files, which
`plain_acl` reads with the help of `yaml_nodes` and `addresses`. Nothing here knows a protocol. Each front
checks a caller's proof and asks for the right that a request needs, as `remoting.guard` does.
"""
