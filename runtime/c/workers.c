/* Shares a parallel loop between its caller and workers that the caller has to itself.
 *
 * The caller works on the loop too. It offers tasks to the workers, and takes back any that has not
 * begun when its own is done, so a worker without a core delays nobody. There are no locks, which a
 * fork could leave held.
 */
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

/* How long a thread spins before it sleeps. Waking one takes tens of microseconds. */
enum { SPIN_BETWEEN_LOOPS_NS = 2000000, SPIN_FOR_WORKER_NS = 300000 };

/* Whether workers spin before they sleep: for long while a run has `callers`, else `idle_ns`. */
struct patience {
    bool spins;
    int idle_ns;
    _Alignas(128) atomic_int callers;
};

static bool may_spin(void) {
    const char *spin_count = getenv("TVM_THREAD_POOL_SPIN_COUNT");
    return !spin_count || strcmp(spin_count, "0");
}

struct loop {
    task_function *function;
    void *data;
    int tasks;
    int dealt;         /* The first tasks go to one thread each, whose caches then stay useful. */
    atomic_int *taken; /* How many of the others have been taken. */
};

/* A caller moves a worker from IDLE through CLAIMED to OFFERED, and back to IDLE from OFFERED or
 * DONE. The worker moves itself from OFFERED through RUNNING to DONE. */
enum { UNBORN, IDLE, CLAIMED, OFFERED, RUNNING, DONE };
struct worker {
    _Alignas(128) atomic_int state;
    atomic_int asleep, awaited;
    int task;
    atomic_int caller_core;
    struct loop loop;
    const struct patience *patience;
};

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

/* Spins for a microsecond or so. Returns whether the worker has reached the state. */
static bool soon_is(struct worker *worker, int state) {
    for (int turn = 0; turn < 32; turn++, relax())
        if (atomic_load_explicit(&worker->state, memory_order_acquire) == state) return true;
    return false;
}

/* Sleeps until the worker has reached the state, or `announce` is called with the same flag. The
 * futex is the flag, since the state may be back where it was before the sleep has begun. */
static void sleep_until(struct worker *worker, int state, atomic_int *sleeping) {
    *sleeping = true;
    if (worker->state != state)
        syscall(SYS_futex, sleeping, FUTEX_WAIT_PRIVATE, true, NULL, NULL, 0);
    *sleeping = false;
}

static void announce(struct worker *worker, int state, atomic_int *sleeping) {
    worker->state = state;
    if (*sleeping && atomic_exchange(sleeping, false))
        syscall(SYS_futex, sleeping, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static bool move(struct worker *worker, int from, int to) {
    return atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void work_from(const struct loop *loop, int task) {
    for (; task < loop->tasks; task = loop->dealt + atomic_fetch_add(loop->taken, 1)) {
        loop->function(loop->data, task);
        if (loop->dealt == loop->tasks) break;
    }
}

/* Workers are not pinned, and the system may wake one on the core of the thread that woke it. */
static void leave_callers_core(struct worker *worker) {
    unsigned core = sched_getcpu(), word_bits = 8 * sizeof(unsigned long);
    if ((int)core != worker->caller_core || core >= 8 * sizeof(struct cores)) return;
    struct cores own = own_cores(), others = own;
    others.bits[core / word_bits] &= ~(1ul << core % word_bits);
    set_own_cores(&others);
    set_own_cores(&own);
}

static void await_offer(struct worker *worker) {
    const struct patience *patience = worker->patience;
    if (soon_is(worker, OFFERED)) return;
    for (int64_t since = now_ns(); !soon_is(worker, OFFERED);) {
        int spin_ns = patience->callers ? SPIN_BETWEEN_LOOPS_NS : patience->idle_ns;
        if (patience->spins && now_ns() - since < spin_ns) continue;
        sleep_until(worker, OFFERED, &worker->asleep);
        leave_callers_core(worker);
        since = now_ns();
    }
}

/* Returns once it is offered a loop without a function. */
static void take_offers(struct worker *worker) {
    for (;;) {
        await_offer(worker);
        if (!move(worker, OFFERED, RUNNING)) continue;
        if (!worker->loop.function) return;
        work_from(&worker->loop, worker->task);
        announce(worker, DONE, &worker->awaited);
    }
}

static void await_done(struct worker *worker) {
    if (soon_is(worker, DONE)) return;
    for (int64_t since = now_ns(); !soon_is(worker, DONE);)
        if (now_ns() - since > SPIN_FOR_WORKER_NS) sleep_until(worker, DONE, &worker->awaited);
}

/* Runs a loop that is dealt to `threads`, with the workers that the caller could claim for it. */
static void share_loop(struct worker **helpers, int helping, int threads, int tasks,
                       task_function *function, void *data) {
    atomic_int taken = 0;
    struct loop loop = {function, data, tasks, threads, &taken};
    for (int i = 0; i < helping; i++) {
        helpers[i]->loop = loop;
        helpers[i]->task = i + 1;
        announce(helpers[i], OFFERED, &helpers[i]->asleep);
    }
    work_from(&loop, 0);
    for (int task = helping + 1; task < threads; task++) function(data, task);
    for (int i = 0; i < helping; i++) {
        if (helpers[i]->state == OFFERED && move(helpers[i], OFFERED, IDLE)) {
            function(data, i + 1);
            helpers[i] = NULL;
        }
    }
    for (int i = 0; i < helping; i++) {
        if (!helpers[i]) continue;
        await_done(helpers[i]);
        atomic_store_explicit(&helpers[i]->state, IDLE, memory_order_release);
    }
}
