/* Sharing work between threads.
 *
 * All threads walk through the same phases. Each has its own stretch of a phase's tasks, so that it reads memory in
 * order and finds its own results in its cache, and then takes what the others have left. A phase ends when its tasks
 * are done, not when every thread has arrived, so a thread whose core was taken by another process delays nobody
 * unless it holds a task.
 */
#pragma once
#include <limits.h>
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "product.h"

typedef struct {
    _Alignas(64) atomic_long value;
} Counter;

typedef struct {
    Counter *claimed, *finished; /* one for each thread, and one for all; they count on from phase to phase */
    int threads, self;
    long phase_start;
    int emptied;      /* stretches of this phase that have no task left, from this thread's own on */
    long unreported;  /* tasks that this thread has claimed, and not yet counted as finished */
    long stretch_end; /* of the last task claimed */
    long awake_ns;    /* this thread's processor time when its last rest ended, or 0 */
} Worker;

/* The process's share of the cores, which may change during a call. */
static atomic_int allowed_threads = INT_MAX, rest_ratio;

/* Only so many threads take tasks. With a ratio, each also rests so many times as long as it has worked. */
void share_cores(int threads, int ratio) { allowed_threads = threads, rest_ratio = ratio; }

/* Runs the next statement on all threads, each with its `worker`. */
#define TEAM(threads)                                                                               \
    Counter counters[threads + 1];                                                                  \
    memset(counters, 0, sizeof counters);                                                           \
    _Pragma("omp parallel num_threads(threads)")                                                    \
    for (Worker state = {counters + 1, counters, threads, omp_get_thread_num()}, *worker = &state;  \
         worker; release_tiles(), worker = NULL)

INLINE long stretch_start(const Worker *worker, int thread, long count) { return count * thread / worker->threads; }

static long clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

INLINE void report_finished(Worker *worker) {
    if (worker->unreported) atomic_fetch_add(&worker->finished->value, worker->unreported);
    worker->unreported = 0;
}

/* Sleeps between two tasks, in short naps so that it is soon back when its share grows. */
static void give_way(Worker *worker, long phase_end) {
    static const struct timespec nap = {0, 2000000};
    report_finished(worker);
    if (rest_ratio && worker->awake_ns) {
        long worked_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - worker->awake_ns;
        long until_ns = clock_ns(CLOCK_MONOTONIC) + rest_ratio * worked_ns;
        if (rest_ratio * worked_ns < nap.tv_nsec) return;
        while (rest_ratio && clock_ns(CLOCK_MONOTONIC) < until_ns) nanosleep(&nap, NULL);
    }
    while (worker->self >= allowed_threads && atomic_load(&worker->finished->value) < phase_end) nanosleep(&nap, NULL);
    worker->awake_ns = rest_ratio ? clock_ns(CLOCK_THREAD_CPUTIME_ID) : 0;
}

/* This thread's next task among `count`, or -1 once all of them are finished. */
static long next_task(Worker *worker, long count) {
    long start = worker->phase_start;
    if (worker->self >= allowed_threads || rest_ratio || worker->awake_ns) give_way(worker, start + count);
    for (; worker->emptied < worker->threads; worker->emptied++) {
        int owner = (worker->self + worker->emptied) % worker->threads;
        long first = start + stretch_start(worker, owner, count), end = start + stretch_start(worker, owner + 1, count);
        atomic_long *claimed = &worker->claimed[owner].value;
        for (long seen = first < end ? atomic_load(claimed) : end, task; (task = MAX(seen, first)) < end;) {
            if (!atomic_compare_exchange_weak(claimed, &seen, task + 1)) continue;
            worker->unreported++, worker->stretch_end = end - start;
            return task - start;
        }
    }
    report_finished(worker);
    for (long spins = 0; atomic_load(&worker->finished->value) < start + count; spins++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins > 4000) sched_yield();
    }
    worker->phase_start += count, worker->emptied = 0;
    return -1;
}
#define PHASE(task, count) for (long task; (task = next_task(worker, count)) >= 0;)

/* Scratch memory is kept per thread and only ever grown. Running out of it ends the process. */
enum Scratch { STAGED, SCORES, ACTIVATIONS, TOWER_KV, TOWER_BLOCKS, SCRATCH_KINDS };
#define HUGE_PAGE_BYTES (2 << 20)

static void *scratch(enum Scratch kind, size_t bytes) {
    static _Thread_local struct { void *memory; size_t bytes; } held[SCRATCH_KINDS];
    if (held[kind].bytes < bytes) {
        free(held[kind].memory);
        size_t unit = bytes < HUGE_PAGE_BYTES / 4 ? 64 : HUGE_PAGE_BYTES;
        held[kind].bytes = CEIL_DIV(bytes + bytes / 4, unit) * unit;
        if (!(held[kind].memory = aligned_alloc(unit, held[kind].bytes))) abort();
#ifdef MADV_HUGEPAGE /* a tile's rows would each lie in another small page */
        if (unit == HUGE_PAGE_BYTES) madvise(held[kind].memory, held[kind].bytes, MADV_HUGEPAGE);
#endif
    }
    return held[kind].memory;
}
