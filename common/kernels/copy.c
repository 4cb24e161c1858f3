/* A copy whose stores pass the cache by. An ordinary store first reads the line that it will overwrite,
 * and memcpy avoids that only for tens of megabytes at once. */
#include <stdint.h>
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define WIDTH 64
#define MOVE(to, from) _mm512_stream_si512((void *)(to), _mm512_loadu_si512(from))
#elif defined(__AVX__)
#define WIDTH 32
#define MOVE(to, from) _mm256_stream_si256((void *)(to), _mm256_loadu_si256((const void *)(from)))
#endif

enum { LINE = 64, PAGE = 4096, STREAMS = 4, AHEAD = 4 * LINE };

void stream_copy(char *to, const char *from, size_t size) {
#ifdef MOVE
    size_t head = -(uintptr_t)to % LINE;
    if (size >= head) {
        memcpy(to, from, head);
        to += head, from += head, size -= head;
    }
    /* Several pages at once, because the processor's prefetcher stops at the end of each. */
    for (; size >= STREAMS * PAGE; to += STREAMS * PAGE, from += STREAMS * PAGE, size -= STREAMS * PAGE)
        for (int start = 0; start < PAGE; start += 2 * LINE)
            for (int at = start; at < STREAMS * PAGE; at += PAGE) {
                __builtin_prefetch(from + at + AHEAD);
                __builtin_prefetch(from + at + AHEAD + LINE);
                for (int i = at; i < at + 2 * LINE; i += WIDTH) MOVE(to + i, from + i);
            }
    _mm_sfence();
#endif
    memcpy(to, from, size);
}
