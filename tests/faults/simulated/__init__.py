"""One broker on a simulated disk and clock, with clients that check it. Read `simulation` first."""
