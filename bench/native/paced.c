/* Sends on a fixed schedule, whatever the server does, while another connection keeps a pull held on each queue.
   A message's latency runs from when it was due to be sent, so a stall counts against every message that it
   holds up. Prints one line of JSON. */
#include "remoting.h"

#include <sys/timerfd.h>

#define USAGE "usage: paced PORT TOPIC GROUP BODY RATE SECONDS END_OFFSET_OF_EACH_QUEUE..."

enum { PULL_SIZE = 32, PULL_NOT_FOUND = 19, PULL_RETRY_IMMEDIATELY = 20, NANOSECONDS = 1000000000 };

static Connection *producer, *consumer;
static long started, interval, last_delivery; /* in nanoseconds */
static long sent, delivered;
/* The messages before the sampled ones see the connections set up. Those after them keep the load on until the
   last sample is in, for a second at most. */
static long most_sends, first_sample, sample_count, sampled;
static long *latencies, *send_delays;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * NANOSECONDS + time.tv_nsec;
}

static long due(long number) {
    return started + number * interval;
}

static int is_sample(long number) {
    return number >= first_sample && number < first_sample + sample_count;
}

static void send_what_is_due(void) {
    read_wall_clock();
    for (long time = now(); due(sent) <= time && sent < most_sends; sent++) {
        remoting_send(producer, sent % queue_count);
        count_request();
        memcpy(producer->out.data + producer->out.end - body_size, &sent, sizeof sent);
        if (is_sample(sent)) send_delays[sent - first_sample] = time - due(sent);
    }
    flush(producer);
}

static void take_receipts(void) {
    for (Frame reply; next_frame(&producer->in, &reply);) {
        count_reply(queue_of(&reply));
        if (!succeeded(&reply)) fail("a refused message has no latency, and leaving it out would flatter the server");
        done[queue_of(&reply)]++;
    }
}

static void sample(const char *record, size_t size, long time) {
    long number;
    if (size < RECORD_BODY_AT + sizeof number) fail("a pull returned a message that was not sent");
    memcpy(&number, record + RECORD_BODY_AT, sizeof number);
    if (number < 0 || number >= sent) fail("a pull returned a message that was not sent");
    if (!is_sample(number)) return;
    if (latencies[number - first_sample]) fail("message %ld was delivered twice", number);
    latencies[number - first_sample] = time - due(number);
    sampled++;
}

static void take_deliveries(void) {
    long time = now();
    for (Frame reply; next_frame(&consumer->in, &reply);) {
        long id = queue_of(&reply), code = NUMBER(&reply, "code");
        if (id < 0 || (code && code != PULL_NOT_FOUND && code != PULL_RETRY_IMMEDIATELY))
            fail("a pull failed: %.*s", (int)reply.header_size, reply.header);
        if (reply.body_size) last_delivery = time;
        delivered += take_records(&reply, id);
        for (size_t at = 0, size; at < reply.body_size; at += size)
            sample(reply.body + at, size = record_size(&reply, at), time);
        append_pull(consumer, id, PULL_SIZE, MAY_BE_HELD);
    }
}

static int start_timer(int poller) {
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK);
    struct itimerspec schedule = {{interval / NANOSECONDS, interval % NANOSECONDS},
                                  {started / NANOSECONDS, started % NANOSECONDS}};
    if (timerfd_settime(timer, TFD_TIMER_ABSTIME, &schedule, NULL) ||
        epoll_ctl(poller, EPOLL_CTL_ADD, timer, &(struct epoll_event){EPOLLIN, {.ptr = NULL}}))
        fail("cannot start a timer: %s", strerror(errno));
    return timer;
}

static void run(int poller) {
    int timer = start_timer(poller);
    while (sampled < sample_count || in_flight) {
        struct epoll_event events[3];
        int ready = epoll_wait(poller, events, 3, PATIENCE_MS);
        if (now() - last_delivery > PATIENCE_MS * 1000000L) fail("%ld messages were sent and %ld delivered", sent, delivered);
        for (int i = 0; i < ready; i++) {
            Connection *connection = events[i].data.ptr;
            if (!connection) {
                if (read(timer, &(uint64_t){0}, 8) > 0 && sampled < sample_count) send_what_is_due();
                continue;
            }
            if (!receive(connection)) fail("the server closed a connection");
            if (connection == producer) take_receipts();
            else take_deliveries();
            flush(connection);
        }
    }
}

static int compare(const void *left, const void *right) {
    return (*(const long *)left > *(const long *)right) - (*(const long *)left < *(const long *)right);
}

static void print_percentiles(const char *name, long *values) {
    qsort(values, sample_count, sizeof *values, compare);
    printf(",\"%s\":{\"p50\":%f,\"p99\":%f}", name, values[sample_count / 2] / 1e3,
           values[sample_count * 99 / 100] / 1e3);
}

int main(int argc, char **argv) {
    if (argc < 8) fail(USAGE);
    name_topic(argv[2], argv[3], argc - 7);
    long rate = positive(argv[5]);
    body_size = positive(argv[4]), batch = 1, interval = NANOSECONDS / rate;
    first_sample = rate / 10, sample_count = rate * atof(argv[6]);
    most_sends = first_sample + sample_count + rate;
    if (body_size < 8 || interval < 1 || sample_count < 1) fail(USAGE);
    latencies = allocate(sample_count, sizeof *latencies);
    send_delays = allocate(sample_count, sizeof *send_delays);

    remoting_prepare();
    int poller = epoll_create1(0);
    producer = dial(positive(argv[1]), poller), consumer = dial(positive(argv[1]), poller);
    for (long id = 0; id < queue_count; id++) {
        next_offsets[id] = atol(argv[7 + id]);
        append_pull(consumer, id, PULL_SIZE, MAY_BE_HELD);
    }
    flush(consumer);

    started = last_delivery = now();
    double cpu_started = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    run(poller);
    printf("{");
    print_counts((now() - started) / 1e9, seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu_started);
    print_percentiles("latency", latencies);
    print_percentiles("send_delay", send_delays);
    puts("}");
}
