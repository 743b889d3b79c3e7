/* Buffered, non-blocking connections on loopback, and Remoting's frames. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SEND_WITH_LONG_NAMES = 10, PULL_MESSAGE = 11, END_TRANSACTION = 37, SEND_MESSAGE = 310, SEND_BATCH = 320 };
enum { BINARY_OPAQUE_AT = 5, BINARY_FIXED_SIZE = 21 };
enum { MAX_FRAME = 16 << 20, READ_SIZE = 256 << 10, MAX_EVENTS = 256 };
enum { RECORD_QUEUE_OFFSET_AT = 20, RECORD_BODY_AT = 88, RECORD_FIXED_SIZE = 91 };
#define RECORD_MAGIC 0xDAA320A7u

typedef struct { char *data; size_t start, end, capacity; } Buffer;
typedef struct { int fd, poller, awaits_room; Buffer in, out; void *own; /* a protocol's */ } Connection;
typedef struct { const char *header, *body; size_t header_size, body_size; int is_binary; } Frame;

__attribute__((noreturn, format(printf, 1, 2))) static inline void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(1);
}

static inline void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("out of memory");
    return memory;
}

static inline uint32_t get_u32(const char *at) {
    uint32_t value;
    memcpy(&value, at, 4);
    return ntohl(value);
}

static inline uint64_t get_u64(const char *at) {
    return (uint64_t)get_u32(at) << 32 | get_u32(at + 4);
}

static inline void put_u32(char *at, uint32_t value) {
    value = htonl(value);
    memcpy(at, &value, 4);
}

static inline char *reserve(Buffer *buffer, size_t size) {
    if (buffer->end + size > buffer->capacity) {
        buffer->capacity = 2 * (buffer->end + size);
        if (!(buffer->data = realloc(buffer->data, buffer->capacity))) fail("out of memory");
    }
    return buffer->data + buffer->end;
}

static inline char *append(Buffer *buffer, const void *data, size_t size) {
    char *at = memcpy(reserve(buffer, size), data, size);
    buffer->end += size;
    return at;
}

static inline void append_text(Buffer *buffer, const char *text) {
    append(buffer, text, strlen(text));
}

static inline void append_u16(Buffer *buffer, uint16_t value) {
    append(buffer, &(uint16_t){htobe16(value)}, 2);
}

static inline void append_u32(Buffer *buffer, uint32_t value) {
    append(buffer, &(uint32_t){htobe32(value)}, 4);
}

static inline void append_u64(Buffer *buffer, uint64_t value) {
    append(buffer, &(uint64_t){htobe64(value)}, 8);
}

static inline void compact(Buffer *buffer) {
    if (!buffer->start) return;
    memmove(buffer->data, buffer->data + buffer->start, buffer->end - buffer->start);
    buffer->end -= buffer->start;
    buffer->start = 0;
}

static inline void append_frame_of(Buffer *buffer, int is_binary, const char *header, size_t header_size,
                                   const Buffer *body) {
    append_u32(buffer, 4 + header_size + body->end);
    append_u32(buffer, is_binary << 24 | header_size);
    append(buffer, header, header_size);
    if (body->end) append(buffer, body->data, body->end);
}

static inline void append_frame(Buffer *buffer, const char *json_header, const Buffer *body) {
    append_frame_of(buffer, 0, json_header, strlen(json_header), body);
}

static inline struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static inline void watch(Connection *connection, int operation) {
    struct epoll_event event = {EPOLLIN | (connection->awaits_room ? EPOLLOUT : 0), {.ptr = connection}};
    if (epoll_ctl(connection->poller, operation, connection->fd, &event)) fail("epoll: %s", strerror(errno));
}

static inline Connection *adopt(int fd, int poller) {
    Connection *connection = allocate(1, sizeof *connection);
    connection->fd = fd;
    connection->poller = poller;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    fcntl(fd, F_SETFL, O_NONBLOCK);
    watch(connection, EPOLL_CTL_ADD);
    return connection;
}

/* Returns 0 once the peer has gone. */
static inline int receive(Connection *connection) {
    compact(&connection->in);
    ssize_t size = recv(connection->fd, reserve(&connection->in, READ_SIZE), READ_SIZE, 0);
    if (size > 0) connection->in.end += size;
    return size > 0 || (size < 0 && errno == EAGAIN);
}

static inline void flush(Connection *connection) {
    Buffer *out = &connection->out;
    if (!out->end) return;
    ssize_t size = send(connection->fd, out->data, out->end, MSG_NOSIGNAL);
    if (size < 0 && errno != EAGAIN) fail("cannot write: %s", strerror(errno));
    if (size > 0) out->start = size;
    compact(out);
    if (connection->awaits_room != (out->end > 0)) {
        connection->awaits_room = out->end > 0;
        watch(connection, EPOLL_CTL_MOD);
    }
}

/* Returns 0 when no whole frame is left. */
static inline int next_frame(Buffer *in, Frame *frame) {
    if (in->end - in->start < 8) return 0;
    const char *at = in->data + in->start;
    size_t size = get_u32(at), header_size = get_u32(at + 4) & 0xFFFFFF;
    if (size > MAX_FRAME || header_size + 4 > size || at[4] & ~1 || header_size < BINARY_FIXED_SIZE)
        fail("received something other than a frame");
    if (in->end - in->start < 4 + size) return 0;
    *frame = (Frame){at + 8, at + 8 + header_size, header_size, size - 4 - header_size, at[4]};
    in->start += 4 + size;
    return 1;
}

/* The number, quoted or bare, under a key of the header. Inside a JSON string the key's quotes would be
   escaped, so a plain search cannot mistake a remark for it. */
#define NUMBER(frame, key) number_after(frame, "\"" key "\":", sizeof(key) + 2)

/* Unlike memmem, it sets up no table. `key` starts with a quote, which is too common to look for. */
static inline const char *find_key(const Frame *frame, const char *key, size_t key_size) {
    const char *last = frame->body - key_size;
    for (const char *at = frame->header; at <= last && (at = memchr(at + 1, key[1], last - at + 1));)
        if (!memcmp(at - 1, key, key_size)) return at - 1;
    return NULL;
}

static inline long number_after(const Frame *frame, const char *key, size_t key_size) {
    const char *at = find_key(frame, key, key_size), *end = frame->body;
    if (at) at += key_size;
    while (at && at < end && (*at == '"' || *at == ' ')) at++;
    if (!at || at == end || *at < '0' || *at > '9')
        fail("no number under %s in %.*s", key, (int)frame->header_size, frame->header);
    long value = 0;
    while (at < end && *at >= '0' && *at <= '9') value = value * 10 + (*at++ - '0');
    return value;
}

static inline long code_of(const Frame *frame) {
    return frame->is_binary ? get_u32(frame->header) >> 16 : NUMBER(frame, "code");
}

static inline long opaque_of(const Frame *frame) {
    return frame->is_binary ? get_u32(frame->header + BINARY_OPAQUE_AT) : NUMBER(frame, "opaque");
}
