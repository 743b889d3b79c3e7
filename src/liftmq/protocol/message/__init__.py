"""A message as the commit log and the wire hold it, in RocketMQ's formats. Read `record` first."""
