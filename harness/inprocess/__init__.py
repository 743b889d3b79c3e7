"""The real broker with no sockets or threads. Read `rig` first: most of the rest drives a `Rig`."""
