"""Real servers on loopback, alone or in clusters. Read `processes` first: the rest builds on it."""
