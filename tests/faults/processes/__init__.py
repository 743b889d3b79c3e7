"""A real process that is killed, flooded, fuzzed or short of disk. Read `test_kills` first."""
