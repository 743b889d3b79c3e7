"""Masters that die, pause or are cut off under load. Read `replica_simulation` first."""
