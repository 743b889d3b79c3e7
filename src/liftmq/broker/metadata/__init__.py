"""What a broker knows besides its messages: topics, groups, consumer offsets, queue locks and clients.

Read `topics` first. It shows the pattern of journalled state: a request is checked and then recorded in the
journal, and only an `apply` method changes the table. `clients` and `pins` are kept in memory alone.
"""
