"""What an operator can learn from a broker: listings, backlogs, message histories, health and metrics.

Long questions are jobs that run between turns. Nothing here writes, but for the two operator's actions in
`pending`.

Read `view` first, for what this package may look at, and then `records` and `delivery`, which the rest build
on.
"""
