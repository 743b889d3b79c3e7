"""RocketMQ's bytes as values and back, with no I/O. Servers and the SDK share it.

`codes`, `errors` and `names` are the vocabulary. Above them, in order: `message` is a stored message,
`remoting` a frame on a connection, `bodies` the JSON inside frames, and `extensions` what liftmq adds.
`insight` is public, and holds the admin client's results. Read `remoting.command` first.
"""
