/* Answers every request with a success of the real size and stores nothing. The generator's rate against it
   is the ceiling of a workload. Prints its port, and exits when a client leaves. */
#include "wire.h"

enum { STORED_PROPERTIES_SIZE = 120 };

static Buffer records;
static long batch, tag_count;
static char *message_ids;

/* Returns the offset after them. */
static long number_records(long offset) {
    for (long i = 0; i < batch; i++, offset += tag_count)
        put_u32(records.data + i * (records.end / batch) + RECORD_QUEUE_OFFSET_AT + 4, offset);
    return offset;
}

static void answer(Connection *connection, const Frame *request, char *header) {
    long opaque = opaque_of(request), code = code_of(request);
    if (code == END_TRANSACTION) return;
    int pulling = code == PULL_MESSAGE;
    char *at = stpcpy(header, "{\"code\":0,\"extFields\":{");
    if (pulling)
        at += sprintf(at, "\"nextBeginOffset\":\"%ld\",\"minOffset\":\"0\",\"maxOffset\":\"1000000\"",
                      number_records(NUMBER(request, "queueOffset")));
    else
        at = stpcpy(stpcpy(stpcpy(at, "\"msgId\":\""), message_ids),
                    "\",\"queueId\":\"0\",\"queueOffset\":\"1000000\",\"MSG_REGION\":\"DefaultRegion\","
                    "\"TRACE_ON\":\"true\",\"transactionId\":\"7F000001000000000000000000000000\"");
    sprintf(stpcpy(at, "},\"flag\":1,\"language\":\"JAVA\",\"version\":0,\"opaque\":"), "%ld}", opaque);
    append_frame(&connection->out, header, pulling ? &records : &(Buffer){0});
}

static void build_answers(long body_size) {
    size_t size = RECORD_FIXED_SIZE + body_size + STORED_PROPERTIES_SIZE;
    char *record = allocate(1, size), *at = message_ids = allocate(batch, 34);
    put_u32(record, size);
    put_u32(record + 4, RECORD_MAGIC);
    for (long i = 0; i < batch; i++) {
        append(&records, record, size);
        at += sprintf(at, "%s%032d", i ? "," : "", 0);
    }
}

int main(int argc, char **argv) {
    if (argc != 4 || atol(argv[1]) < 1 || (batch = atol(argv[2])) < 1 || (tag_count = atol(argv[3])) < 1)
        fail("usage: null_responder BODY BATCH TAGS");
    build_answers(atol(argv[1]));
    char *header = allocate(1, strlen(message_ids) + 512);

    struct sockaddr_in address = loopback(0);
    int listener = socket(AF_INET, SOCK_STREAM, 0), poller = epoll_create1(0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ||
        epoll_ctl(poller, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.ptr = NULL}}))
        fail("cannot listen: %s", strerror(errno));
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);

    for (;;) {
        struct epoll_event events[MAX_EVENTS];
        int ready = epoll_wait(poller, events, MAX_EVENTS, -1);
        for (int i = 0; i < ready; i++) {
            Connection *connection = events[i].data.ptr;
            if (!connection) {
                adopt(accept(listener, NULL, NULL), poller);
                continue;
            }
            if (!receive(connection)) return 0;
            for (Frame request; next_frame(&connection->in, &request);) answer(connection, &request, header);
            flush(connection);
        }
    }
}
