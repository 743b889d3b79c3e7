"""Taking over a store from Apache's broker, and leaving one that it can open."""
