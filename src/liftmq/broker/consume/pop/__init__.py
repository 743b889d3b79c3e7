"""Pop: any number of a group's consumers share a queue, message by message. Read queues.py first.

A pop takes some messages and makes them *invisible* to the rest of the group for a time. They are then *in
flight*, and the consumer has a *receipt handle* for each. An *ack* finishes a message. If the invisible time
runs out first it is *redelivered*, and after its last attempt it becomes a dead letter. A group that pops in
order gets the messages of one *message group* from the oldest on, and no later ones while any is in flight.

No message is copied for this. A pop is one journal record that lists offsets, and so is an ack.

    messages.py    one unfinished message, and its states
    queues.py      one group's state in one queue. state.py has them all, and applies the journal to them
    held_pops.py   where a front hands a pop in, and where it waits
    pops.py        one look through the queues. opening.py opens them, and picker.py chooses the messages
    acks.py        acks, and changes of the invisible time
    redelivery.py  the end of an invisible time, and dead letters
    retention.py   in-flight messages whose segments are about to be removed
"""
