/* The process's one thread pool, which all models and all callers share.
 *
 * The caller of a parallel loop works on it too. It offers tasks to idle workers, and takes back
 * any that has not begun when its own is done, so a worker without a core delays nobody. There are
 * no locks, which a fork could leave held.
 */
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>

/* How long a thread spins before it sleeps. Waking one takes tens of microseconds. */
enum { IDLE_SPIN_NS = 200000, SPIN_BETWEEN_LOOPS_NS = 2000000, SPIN_FOR_WORKER_NS = 300000 };
enum { WORKER_STACK_BYTES = 4 << 20 };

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
    struct team *team;
};

/* What a thread passes on to those that it starts. The child of a fork has none of its parent's
 * threads, so the process counts too. */
struct lineage {
    struct cores cores;
    long process, policy, niceness;
};

/* The workers for the callers of one lineage. */
struct team {
    struct team *next;
    struct lineage lineage;
    int core_count, quota;
    bool spins;
    _Alignas(128) atomic_int callers;
    struct worker workers[];
};

static _Atomic(struct team *) teams;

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
    if (soon_is(worker, OFFERED)) return;
    for (int64_t since = now_ns(); !soon_is(worker, OFFERED);) {
        int patience = worker->team->callers ? SPIN_BETWEEN_LOOPS_NS : IDLE_SPIN_NS;
        if (worker->team->spins && now_ns() - since < patience) continue;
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

static void *serve(void *worker) {
    pthread_setname_np(pthread_self(), "trimfleet");
    leave_callers_core(worker);
    take_offers(worker);
    return NULL;
}

/* The thread inherits the caller's affinity and priority. It takes none of the program's
 * signals. If the system refuses it, the worker stays CLAIMED, and callers do without. */
static bool start(struct worker *worker, struct team *team) {
    pthread_t thread;
    pthread_attr_t attributes;
    sigset_t all, before;
    worker->team = team;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = !pthread_create(&thread, &attributes, serve, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

static bool claim(struct worker *worker, struct team *team) {
    bool unborn = false;
    if (!move(worker, IDLE, CLAIMED) && !(unborn = move(worker, UNBORN, CLAIMED))) return false;
    atomic_store_explicit(&worker->caller_core, sched_getcpu(), memory_order_relaxed);
    return !unborn || start(worker, team);
}

static struct team *new_team(const struct lineage *lineage) {
    int count = count_of(&lineage->cores);
    const char *spin_count = getenv("TVM_THREAD_POOL_SPIN_COUNT");
    size_t bytes = sizeof(struct team) + (count - 1) * sizeof(struct worker);
    struct team *team = aligned_alloc(_Alignof(struct team), bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    team->lineage = *lineage;
    team->spins = !spin_count || strcmp(spin_count, "0");
    team->core_count = count;
    team->quota = quota_cores();
    return team;
}

/* NULL if there is no memory for one. */
static struct team *own_team(void) {
    struct lineage own = {own_cores(), getpid(), sched_getscheduler(0),
                          getpriority(PRIO_PROCESS, 0)};
    for (struct team *first = teams;;) {
        for (struct team *team = first; team; team = team->next)
            if (!memcmp(&team->lineage, &own, sizeof own)) return team;
        struct team *team = new_team(&own);
        if (!team) return NULL;
        team->next = first;
        if (atomic_compare_exchange_strong(&teams, &first, team)) return team;
        free(team);
    }
}

/* The callers divide the cores between them. A model that was told to use more threads than the
 * quota allows gets them. */
static int threads_for(const struct team *team, int tasks) {
    int cores = tasks > team->quota ? tasks : team->quota;
    if (cores > team->core_count) cores = team->core_count;
    int share = cores / team->callers;
    return share > tasks ? tasks : share ? share : 1;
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

static void pool_parallel_for(void **session, int tasks, task_function *function, void *data) {
    if (!*session && (*session = own_team())) ((struct team *)*session)->callers++;
    struct team *team = *session;
    int threads = team ? threads_for(team, tasks) : 1, helping = 0;
    struct worker *helpers[MOST_THREADS];
    for (int i = 0; helping < threads - 1 && i < team->core_count - 1; i++)
        if (claim(&team->workers[i], team)) helpers[helping++] = &team->workers[i];
    share_loop(helpers, helping, threads, tasks, function, data);
}

static void pool_finish(void *session) {
    if (session) ((struct team *)session)->callers--;
}

/* Every model.so holds a copy of this file. The dynamic loader gives them all the same definition
 * of a "unique" symbol, and never unloads the library that it came from. C cannot declare one. */
__attribute__((used, visibility("hidden")))
const struct pool trimfleet_own_pool = {pool_parallel_for, pool_finish};
extern const struct pool *const trimfleet_pool_1;
__asm__(".pushsection .data.rel.ro, \"aw\"\n"
        ".balign 8\n"
        ".globl trimfleet_pool_1\n"
        ".type trimfleet_pool_1, %gnu_unique_object\n"
        ".size trimfleet_pool_1, 8\n"
        "trimfleet_pool_1: .quad trimfleet_own_pool\n"
        ".popsection");
