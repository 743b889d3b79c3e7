/* JetStream publishes, to one stream for each queue. A batch is a fast-ingest batch, which gets one receipt.
   Replies go to `inbox.QUEUE.SOCKET`, and below that for a batch. */
#include "load.h"

enum { BATCH_START, BATCH_APPEND, BATCH_COMMIT };

static void append_publish(Buffer *out, long id, const char *inbox) {
    char line[512];
    append(out, line, sprintf(line, "PUB %s-%ld %s %ld\r\n", topic, id, inbox, body_size));
    append_payload(out);
    append(out, "\r\n", 2);
}

static void nats_open(Connection *connection) {
    char text[128];
    int size = sprintf(text, "CONNECT {\"verbose\":false}\r\nSUB inbox.*.%d%s 1\r\n", connection->fd,
                       batch == 1 ? "" : ".>");
    append(&connection->out, text, size);
    Buffer *publishes = connection->own = allocate(queue_count, sizeof *publishes);
    for (long id = 0; id < queue_count; id++)
        for (long number = 1; number <= batch; number++) {
            /* The socket is also the batch's id, which is free again once the batch before it is committed. */
            size = sprintf(text, "inbox.%ld.%d", id, connection->fd);
            int step = number == batch ? BATCH_COMMIT : number == 1 ? BATCH_START : BATCH_APPEND;
            if (batch > 1) sprintf(text + size, ".%ld.fail.%ld.%d.$FI", batch, number, step);
            append_publish(&publishes[id], id, text);
        }
}

static void nats_send(Connection *connection, long id) {
    const Buffer *publishes = connection->own;
    append(&connection->out, publishes[id].data, publishes[id].end);
}

#define STARTS(text, prefix) (!strncmp(text, prefix, sizeof(prefix) - 1))
#define HOLDS(frame, text) memmem((frame)->header, (frame)->header_size, text, sizeof(text) - 1)

static long nats_take_receipt(Connection *connection) {
    Buffer *in = &connection->in;
    for (const char *line, *line_end; (line_end = memchr(line = in->data + in->start, '\n', in->end - in->start));) {
        size_t line_size = line_end + 1 - line;
        if (!STARTS(line, "MSG inbox.")) {
            if (STARTS(line, "PING")) append(&connection->out, "PONG\r\n", 6);
            else if (!STARTS(line, "INFO")) fail("NATS said %.*s", (int)line_size, line);
            in->start += line_size;
            continue;
        }
        size_t size = atol(memrchr(line, ' ', line_size));
        if (in->end - in->start < line_size + size + 2) break;
        in->start += line_size + size + 2;
        Frame reply = {line_end + 1, line_end + 1 + size, size, 0, 0};
        if (HOLDS(&reply, "\"type\":\"ack\"")) continue; /* flow control within a batch */
        long id = atol(line + strlen("MSG inbox."));
        count_reply(id);
        if (HOLDS(&reply, "\"error\"") || HOLDS(&reply, "\"type\"")) {
            /* The rest of a broken batch is answered message by message, which would upset the count. */
            if (batch > 1) fail("NATS broke off a batch: %.*s", (int)size, reply.header);
            if (count_failure(NUMBER(&reply, "code"))) fprintf(stderr, "first failure: %.*s\n", (int)size, reply.header);
        } else if (NUMBER(&reply, "seq") < 1 || (batch > 1 && NUMBER(&reply, "count") != batch))
            fail("NATS acknowledged something other than what was sent: %.*s", (int)size, reply.header);
        else done[id] += batch;
        return id;
    }
    return -1;
}
