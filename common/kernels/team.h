/* Sharing work between threads.
 *
 * All threads walk through the same phases. Each has its own stretch of a phase's tasks, so that it reads memory in
 * order and finds its own results in its cache, and then takes what the others have left. A phase ends when its tasks
 * are done, not when every thread has arrived, so a thread whose core was taken by another process delays nobody
 * unless it holds a task.
 */
#pragma once
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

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
} Worker;

/* Runs the next statement on all threads, each with its `worker`. */
#define TEAM(threads)                                                                               \
    Counter counters[threads + 1];                                                                  \
    memset(counters, 0, sizeof counters);                                                           \
    _Pragma("omp parallel num_threads(threads)")                                                    \
    for (Worker state = {counters + 1, counters, threads, omp_get_thread_num()}, *worker = &state;  \
         worker; release_tiles(), worker = NULL)

INLINE long stretch_start(const Worker *worker, int thread, long count) { return count * thread / worker->threads; }

/* This thread's next task among `count`, or -1 once all of them are finished. */
static long next_task(Worker *worker, long count) {
    long start = worker->phase_start;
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
    if (worker->unreported) atomic_fetch_add(&worker->finished->value, worker->unreported);
    for (long spins = 0; atomic_load(&worker->finished->value) < start + count; spins++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins > 4000) sched_yield();
    }
    worker->phase_start += count, worker->emptied = worker->unreported = 0;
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
