/* HMAC-SHA1, so that the generator needs no library. It uses the processor's SHA instructions where it has them. */
#pragma once
#include "wire.h"

enum { SHA1_BLOCK = 64, SHA1_SIZE = 20 };

typedef struct { uint32_t words[5]; } Sha1;

static inline uint32_t rotate(uint32_t value, int bits) {
    return value << bits | value >> (32 - bits);
}

static void absorb_portably(Sha1 *state, const char *block, size_t size) {
    for (; size; size -= SHA1_BLOCK, block += SHA1_BLOCK) {
        uint32_t w[16], *words = state->words, a = words[0], b = words[1], c = words[2], d = words[3], e = words[4];
#pragma GCC unroll 80
        for (int i = 0; i < 80; i++) {
            w[i % 16] = i < 16 ? get_u32(block + 4 * i)
                               : rotate(w[(i + 13) % 16] ^ w[(i + 8) % 16] ^ w[(i + 2) % 16] ^ w[i % 16], 1);
            uint32_t mixed = i < 20   ? ((b & c) | (~b & d)) + 0x5A827999
                             : i < 40 ? (b ^ c ^ d) + 0x6ED9EBA1
                             : i < 60 ? ((b & c) | (b & d) | (c & d)) + 0x8F1BBCDC
                                      : (b ^ c ^ d) + 0xCA62C1D6;
            uint32_t next = rotate(a, 5) + mixed + e + w[i % 16];
            e = d, d = c, c = rotate(b, 30), b = a, a = next;
        }
        words[0] += a, words[1] += b, words[2] += c, words[3] += d, words[4] += e;
    }
}

static void (*absorb)(Sha1 *, const char *blocks, size_t size) = absorb_portably;

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

__attribute__((target("sha,sse4.1"))) static void absorb_natively(Sha1 *state, const char *block, size_t size) {
    const __m128i reversed = _mm_set_epi64x(0x0001020304050607, 0x08090A0B0C0D0E0F);
    __m128i abcd = _mm_shuffle_epi32(_mm_loadu_si128((void *)state->words), 0x1B);
    __m128i e = _mm_set_epi32(state->words[4], 0, 0, 0);
    for (; size; size -= SHA1_BLOCK, block += SHA1_BLOCK) {
        __m128i w[4], first = abcd, before = abcd;
#pragma GCC unroll 20
        for (int i = 0; i < 20; i++) { /* four rounds each */
            if (i < 4) w[i] = _mm_shuffle_epi8(_mm_loadu_si128((const void *)(block + 16 * i)), reversed);
            else w[i % 4] = _mm_sha1msg2_epu32(_mm_sha1msg1_epu32(w[i % 4], w[(i + 1) % 4]) ^ w[(i + 2) % 4], w[(i + 3) % 4]);
            __m128i input = i ? _mm_sha1nexte_epu32(before, w[i % 4]) : _mm_add_epi32(e, w[0]);
            before = abcd;
            abcd = i < 5    ? _mm_sha1rnds4_epu32(abcd, input, 0)
                   : i < 10 ? _mm_sha1rnds4_epu32(abcd, input, 1)
                   : i < 15 ? _mm_sha1rnds4_epu32(abcd, input, 2)
                            : _mm_sha1rnds4_epu32(abcd, input, 3);
        }
        e = _mm_sha1nexte_epu32(before, e);
        abcd = _mm_add_epi32(abcd, first);
    }
    _mm_storeu_si128((void *)state->words, _mm_shuffle_epi32(abcd, 0x1B));
    state->words[4] = _mm_extract_epi32(e, 3);
}

__attribute__((constructor)) static void choose_sha1(void) {
    unsigned a, b, c, d;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_SHA) absorb = absorb_natively;
}
#endif

static Sha1 inner_start, outer_start;
static Buffer inner_digest;

/* Fills up the last block of a text that follows the key's block. */
static inline void pad_for_hmac(Buffer *text) {
    uint64_t bits = 8 * (SHA1_BLOCK + text->end);
    append(text, "\x80", 1);
    while (text->end % SHA1_BLOCK != SHA1_BLOCK - 8) append(text, "", 1);
    append_u64(text, bits);
}

static inline Sha1 after_key(const char *secret, char mask) {
    Sha1 state = {{0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0}};
    char block[SHA1_BLOCK];
    for (size_t i = 0; i < SHA1_BLOCK; i++) block[i] = mask ^ (i < strlen(secret) ? secret[i] : 0);
    absorb(&state, block, SHA1_BLOCK);
    return state;
}

static inline void set_secret(const char *secret) {
    if (strlen(secret) > SHA1_BLOCK) fail("the secret is too long");
    inner_start = after_key(secret, 0x36), outer_start = after_key(secret, 0x5C);
    append(&inner_digest, (char[SHA1_SIZE]){0}, SHA1_SIZE);
    pad_for_hmac(&inner_digest);
}

static inline void put_digest(char *at, Sha1 state, const Buffer *padded) {
    absorb(&state, padded->data, padded->end);
    for (int i = 0; i < 5; i++) put_u32(at + 4 * i, state.words[i]);
}

/* Writes the 28 characters of base64. */
static inline void put_signature(char *at, const Buffer *padded) {
    char digest[SHA1_SIZE + 2] = {0};
    put_digest(inner_digest.data, inner_start, padded);
    put_digest(digest, outer_start, &inner_digest);
    for (int group = 0; group < 7; group++)
        for (int i = 0; i < 4; i++)
            *at++ = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
                [get_u32(digest + 3 * group) >> (26 - 6 * i) & 63];
    at[-1] = '=';
}
