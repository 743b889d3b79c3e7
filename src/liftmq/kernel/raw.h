/* The operations of raw.py, which explains them, in C and with no checks. */
#ifndef LIFTMQ_RAW_H
#define LIFTMQ_RAW_H

#include <Python.h>
#include <stdint.h>
#include <string.h>
#ifndef _WIN32
#include <dlfcn.h>
#endif

typedef int64_t raw_i64;
typedef const unsigned char *raw_in;
typedef unsigned char *raw_out;

static inline raw_out raw_resize(PyObject *buffer, raw_i64 size) {
#if !defined(__SANITIZE_ADDRESS__) && !defined(Py_GIL_DISABLED) /* Spare room would hide an overrun. */
    PyByteArrayObject *array = (PyByteArrayObject *)buffer;
    if (array->ob_exports == 0 && size >= 0 && size < array->ob_alloc - (array->ob_start - array->ob_bytes)) {
        Py_SET_SIZE(array, size); /* PyByteArray_Resize would give memory back, only to need it again. */
        array->ob_start[size] = 0;
        return (raw_out)array->ob_start;
    }
#endif
    return PyByteArray_Resize(buffer, size) < 0 ? NULL : (raw_out)PyByteArray_AS_STRING(buffer);
}

static inline PyObject *raw_take(raw_in data, raw_i64 start, raw_i64 end) {
    return PyBytes_FromStringAndSize((const char *)data + start, end - start);
}

static inline raw_i64 raw_copy(raw_out out, raw_i64 at, raw_in data, raw_i64 start, raw_i64 end) {
    memmove(out + at, data + start, end - start);
    return at + end - start;
}

static inline raw_i64 raw_put_word(raw_out out, raw_i64 at, const char *word) {
    memcpy(out + at, word, strlen(word));
    return at + strlen(word);
}

/* Compilers turn these shifts into one load or store and a byte swap. */
static inline raw_i64 raw_get_i16(raw_in data, raw_i64 at) { return (int16_t)(data[at] << 8 | data[at + 1]); }

static inline raw_i64 raw_get_i32(raw_in data, raw_i64 at) {
    raw_in p = data + at;
    return (int32_t)((uint32_t)p[0] << 24 | (uint32_t)p[1] << 16 | (uint32_t)p[2] << 8 | p[3]);
}

static inline raw_i64 raw_get_i64(raw_in data, raw_i64 at) {
    return (raw_i64)((uint64_t)raw_get_i32(data, at) << 32 | (uint32_t)raw_get_i32(data, at + 4));
}

static inline raw_i64 raw_put_i16(raw_out out, raw_i64 at, raw_i64 number) {
    out[at] = (unsigned char)(number >> 8);
    out[at + 1] = (unsigned char)number;
    return at + 2;
}

static inline raw_i64 raw_put_i32(raw_out out, raw_i64 at, raw_i64 number) {
    uint32_t n = (uint32_t)number;
    unsigned char bytes[4] = {n >> 24, n >> 16 & 0xFF, n >> 8 & 0xFF, n & 0xFF};
    memcpy(out + at, bytes, 4);
    return at + 4;
}

static inline raw_i64 raw_put_i64(raw_out out, raw_i64 at, raw_i64 number) {
    return raw_put_i32(out, raw_put_i32(out, at, number >> 32), number);
}

static inline raw_i64 raw_put_hex(raw_out out, raw_i64 at, raw_i64 number) {
    for (int shift = 32; shift >= 0; shift -= 32) {
        /* Each of eight nibbles gets a byte of its own, and all become text at once. */
        uint64_t word = (uint32_t)(number >> shift);
        word = (word | word << 16) & 0x0000FFFF0000FFFF;
        word = (word | word << 8) & 0x00FF00FF00FF00FF;
        word = (word | word << 4) & 0x0F0F0F0F0F0F0F0F;
        uint64_t letters = (word + 0x0606060606060606) >> 4 & 0x0101010101010101;
        at = raw_put_i64(out, at, (raw_i64)(word + 0x3030303030303030 + 7 * letters));
    }
    return at;
}

static inline raw_i64 raw_wrap_i32(raw_i64 number) { return (int32_t)(uint32_t)number; }

static inline int raw_equal(raw_in data, raw_i64 start, raw_in other, raw_i64 other_start, raw_i64 size) {
    return memcmp(data + start, other + other_start, size) == 0;
}

static inline int raw_spells(raw_in data, raw_i64 start, raw_i64 end, const char *word) {
    return end - start == (raw_i64)strlen(word) && memcmp(data + start, word, strlen(word)) == 0;
}

/* The searches look at eight bytes a step. `hits` sets the top bit of the first byte of `word` that is
   wanted, and of none before it. The last few bytes are looked at one by one, so nothing is read past `end`. */
#define RAW_EACH(byte) (0x0101010101010101ULL * (byte))
#define RAW_BELOW(word, byte) (((word) - RAW_EACH(byte)) & ~(word))
#if defined(__GNUC__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define RAW_SKIP_WORDS(hits)                                   \
    for (uint64_t word, found; start + 8 <= end; start += 8) { \
        memcpy(&word, data + start, 8);                        \
        if ((found = (hits) & RAW_EACH(0x80)))                 \
            return start + (__builtin_ctzll(found) >> 3);      \
    }
#else
#define RAW_SKIP_WORDS(hits)
#endif

static inline raw_i64 raw_find(raw_in data, raw_i64 byte, raw_i64 start, raw_i64 end) {
    RAW_SKIP_WORDS(RAW_BELOW(word ^ RAW_EACH(byte), 1))
    while (start < end && data[start] != byte) start++;
    return start;
}

static inline raw_i64 raw_ascii_end(raw_in data, raw_i64 start, raw_i64 end) {
    RAW_SKIP_WORDS(word)
    while (start < end && data[start] < 0x80) start++;
    return start;
}

static inline raw_i64 raw_plain_end(raw_in data, raw_i64 start, raw_i64 end) {
    RAW_SKIP_WORDS(RAW_BELOW(word, 0x20) | RAW_BELOW(word ^ RAW_EACH('"'), 1) | RAW_BELOW(word ^ RAW_EACH('\\'), 1))
    while (start < end && data[start] >= 0x20 && data[start] != '"' && data[start] != '\\') start++;
    return start;
}

/* The isal package holds ISA-L's CRC. Where its library shows that function, it is called directly. */
static PyObject *raw_isal;
static uint32_t (*raw_isal_crc)(uint32_t, raw_in, uint64_t);

static inline int raw_load_isal(void) {
    if (!(raw_isal = PyImport_ImportModule("isal.isal_zlib"))) return -1;
#ifndef _WIN32
    PyObject *name = PyModule_GetFilenameObject(raw_isal);
    PyObject *path = name ? PyUnicode_EncodeFSDefault(name) : NULL;
    void *library = path ? dlopen(PyBytes_AS_STRING(path), RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (library) raw_isal_crc = (uint32_t (*)(uint32_t, raw_in, uint64_t))dlsym(library, "crc32_gzip_refl");
    Py_XDECREF(name);
    Py_XDECREF(path);
    PyErr_Clear();
#endif
    return 0;
}

static inline raw_i64 raw_crc_by_python(raw_in data, raw_i64 size) {
    if (!raw_isal && raw_load_isal() < 0) return -1;
    PyObject *view = PyMemoryView_FromMemory((char *)data, size, PyBUF_READ);
    PyObject *number = view ? PyObject_CallMethod(raw_isal, "crc32", "O", view) : NULL;
    raw_i64 value = number ? (raw_i64)(PyLong_AsUnsignedLong(number) & 0x7FFFFFFF) : -1;
    Py_XDECREF(view);
    Py_XDECREF(number);
    return value;
}

static inline raw_i64 raw_crc(raw_in data, raw_i64 start, raw_i64 end) {
#ifdef __SANITIZE_ADDRESS__ /* The sanitizer cannot see into assembly. */
    for (raw_i64 at = start; at < end; at++) (void)*(volatile const unsigned char *)(data + at);
#endif
    if (!raw_isal_crc) return raw_crc_by_python(data + start, end - start);
    return raw_isal_crc(0, data + start, end - start) & 0x7FFFFFFF;
}

static inline void raw_prefetch(raw_in data, raw_i64 at) {
#ifdef __GNUC__
    __builtin_prefetch(data + at);
#endif
}

#endif
