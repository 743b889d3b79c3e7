"""Messages that are stored now and delivered later: timers, half messages and retries.

A pending message is a record in an internal topic, with its destination in REAL_TOPIC and REAL_QID. The
record that ends it names its log offset in `source`, so one append both delivers the message and marks it
done. Replay rebuilds everything here from those records.

Read `timers` first, then `transactions` and `check_backs`. `retries` builds on timers.
"""
