/* The process's one thread pool, which all models and all callers share. For each parallel loop, a
 * caller claims the workers that are idle. */
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>

enum { IDLE_SPIN_NS = 200000, WORKER_STACK_BYTES = 4 << 20 };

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
    struct patience patience;
    struct worker workers[];
};

static _Atomic(struct team *) teams;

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
    worker->patience = &team->patience;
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
    size_t bytes = sizeof(struct team) + (count - 1) * sizeof(struct worker);
    struct team *team = aligned_alloc(_Alignof(struct team), bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    team->lineage = *lineage;
    team->patience.spins = may_spin();
    team->patience.idle_ns = IDLE_SPIN_NS;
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
    int share = cores / team->patience.callers;
    return share > tasks ? tasks : share ? share : 1;
}

static void pool_parallel_for(void **session, int tasks, task_function *function, void *data) {
    if (!*session && (*session = own_team())) ((struct team *)*session)->patience.callers++;
    struct team *team = *session;
    int threads = team ? threads_for(team, tasks) : 1, helping = 0;
    struct worker *helpers[MOST_THREADS];
    for (int i = 0; helping < threads - 1 && i < team->core_count - 1; i++)
        if (claim(&team->workers[i], team)) helpers[helping++] = &team->workers[i];
    share_loop(helpers, helping, threads, tasks, function, data);
}

static void pool_finish(void *session) {
    if (session) ((struct team *)session)->patience.callers--;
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
