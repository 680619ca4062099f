/* Performs the policy's blocks, with a thread for each core.
 *
 * A block's first thread leads: it makes the calls, and the others help with their parallel loops.
 * Whichever thread reports an event takes the lock, asks the policy, and hands out the next blocks.
 * Python lends the threads, submits requests, and reads the tickets of finished ones from a pipe.
 */
#define _GNU_SOURCE
#pragma GCC diagnostic ignored "-Wunused-function" /* It needs only part of the runtime's files. */
#include "internal.h"

#include <errno.h>
#include <pthread.h>

#include "host.c"
#include "workers.c"

#include "policy.c"

/* A free core soon sleeps, since the threads that carry requests and answers need it. */
enum { FREE_SPIN_NS = 20000 };

/* How to run a model: call by call, or, if it has no `engine`, by `run_whole`. */
struct runner {
    struct engine *engine;
    begin_function *begin;
    perform_function *perform;
    end_function *end;
    version_function *version;
    void (*run_whole)(int64_t ticket);
    bool one_at_a_time;
};

/* The requests that Python has joined into one run. To the policy they are one `request`. */
struct batch {
    struct request request;
    const struct runner *runner;
    int64_t ticket;
    void *const *data;
    const int64_t *values;
    double *seconds; /* NULL, or gets the time of each call. */
    struct workspace *workspace;
    bool failed;
};

struct core {
    struct worker worker;
    struct patience patience;
    struct batch *batch; /* The one that it leads. */
    struct core *helpers[MOST_THREADS];
    int helping;
};

struct counts {
    int64_t blocks, blocks_ended_early, other_versions;
    double slowdown, deciding_s;
};

struct dispatcher {
    pthread_mutex_t lock;
    struct policy policy;
    struct counts counts;
    struct core *cores;
    struct core *idle[MOST_THREADS]; /* The policy's `free_cores`. The last was freed last. */
    int idle_count, finished_pipe;
    bool closing;
};

static double now_s(void) { return now_ns() / 1e9; }

static void block_parallel_for(void **session, int tasks, task_function *function, void *data) {
    struct core *leader = *session;
    struct worker *helpers[MOST_THREADS];
    for (int i = 0; i < leader->helping; i++) helpers[i] = &leader->helpers[i]->worker;
    share_loop(helpers, leader->helping, leader->helping + 1, tasks, function, data);
}

static void block_finish(void *session) { (void)session; }

/* An offer without a loop makes the thread look at its `batch`. */
static void wake(struct core *core) {
    core->worker.loop.function = NULL;
    announce(&core->worker, OFFERED, &core->worker.asleep);
}

static struct core *take_core(struct dispatcher *dispatcher) {
    return dispatcher->idle[--dispatcher->idle_count];
}

static void free_core(struct dispatcher *dispatcher, struct core *core) {
    core->patience.callers = 0;
    dispatcher->idle[dispatcher->idle_count++] = core;
}

/* With the lock held. `own` is the calling thread's core, if it has one. */
static void hand_out_blocks(struct dispatcher *dispatcher, struct core *own) {
    double now = now_s();
    for (struct request *request; (request = policy_next(&dispatcher->policy, now));) {
        struct core *leader = take_core(dispatcher);
        leader->batch = (struct batch *)request;
        leader->helping = request->block.cores - 1;
        for (int i = 0; i < leader->helping; i++) leader->helpers[i] = take_core(dispatcher);
        if (leader == own) continue;
        leader->worker.caller_core = own ? sched_getcpu() : -1;
        wake(leader);
    }
    policy_review(&dispatcher->policy, now);
}

/* Returns the call that it reached, and counts the calls that ran another version than the plan's. */
static int perform_calls(const struct policy *policy, struct core *leader, int64_t *other_versions) {
    static const struct pool pool = {block_parallel_for, block_finish};
    struct batch *batch = leader->batch;
    const struct runner *runner = batch->runner;
    struct request *request = &batch->request;
    int call = request->next_call, calls = request->profile->calls;
    if (!runner->engine) return runner->run_whole(batch->ticket), calls;
    if (!batch->workspace && runner->begin(runner->engine, batch->values, &batch->workspace))
        return batch->failed = true, calls;
    for (int i = 0; i < leader->helping; i++) {
        leader->helpers[i]->patience.callers = 1;
        leader->helpers[i]->worker.caller_core = sched_getcpu();
    }
    while (call < request->block.end) {
        int version = policy_version(policy, request, call);
        kernel_function *kernel = version ? runner->version(call, version) : NULL;
        struct turn turn = {call, kernel, &pool, leader, request->block.cores};
        double began = batch->seconds ? now_s() : 0;
        if (runner->perform(runner->engine, batch->workspace, batch->data, batch->values, &turn))
            return batch->failed = true, calls;
        if (batch->seconds) batch->seconds[call] = now_s() - began;
        if (kernel) ++*other_versions;
        call++;
        if (atomic_load_explicit(&request->block.should_end, memory_order_relaxed)) break;
    }
    return call;
}

/* A failed batch's ticket is written as its negative. */
static void report_finished(struct dispatcher *dispatcher, struct batch *batch) {
    int64_t ticket = batch->failed ? -batch->ticket : batch->ticket;
    free(batch);
    while (write(dispatcher->finished_pipe, &ticket, sizeof ticket) < 0 && errno == EINTR) {}
}

/* Entered and left with the lock held. */
static void lead_block(struct dispatcher *dispatcher, struct core *core) {
    struct batch *batch = core->batch;
    pthread_mutex_unlock(&dispatcher->lock);
    int64_t other_versions = 0;
    double began = now_s();
    int reached = perform_calls(&dispatcher->policy, core, &other_versions);
    double ended = now_s();
    if (batch->workspace && reached == batch->request.profile->calls)
        batch->runner->end(batch->workspace);

    pthread_mutex_lock(&dispatcher->lock);
    struct counts *counts = &dispatcher->counts;
    counts->blocks++;
    counts->blocks_ended_early += reached < batch->request.block.end;
    counts->other_versions += other_versions;
    bool finished =
        policy_block_ended(&dispatcher->policy, &batch->request, reached, ended - began);
    core->batch = NULL;
    core->worker.state = IDLE;
    while (core->helping) free_core(dispatcher, core->helpers[--core->helping]);
    free_core(dispatcher, core);
    hand_out_blocks(dispatcher, core);
    counts->deciding_s += now_s() - ended;
    if (!finished) return;
    pthread_mutex_unlock(&dispatcher->lock);
    report_finished(dispatcher, batch);
    pthread_mutex_lock(&dispatcher->lock);
}

/* What the thread of each core runs, until the dispatcher is closed. */
void dispatcher_work(struct dispatcher *dispatcher, int number) {
    struct core *core = &dispatcher->cores[number];
    pthread_setname_np(pthread_self(), "trimfleet serve");
    pthread_mutex_lock(&dispatcher->lock);
    while (!dispatcher->closing) {
        if (core->batch) {
            core->worker.state = RUNNING; /* It may have been woken before it began to wait. */
            lead_block(dispatcher, core);
            continue;
        }
        pthread_mutex_unlock(&dispatcher->lock);
        take_offers(&core->worker);
        pthread_mutex_lock(&dispatcher->lock);
    }
    pthread_mutex_unlock(&dispatcher->lock);
}

/* NULL if there is no memory for it. */
struct dispatcher *dispatcher_new(const struct rules *rules, int cores, int finished_pipe) {
    struct dispatcher *dispatcher = calloc(1, sizeof *dispatcher);
    struct core *each = aligned_alloc(_Alignof(struct core), cores * sizeof *each);
    if (!dispatcher || !each) return free(dispatcher), free(each), NULL;
    pthread_mutexattr_t spins_briefly;
    pthread_mutexattr_init(&spins_briefly);
    pthread_mutexattr_settype(&spins_briefly, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&dispatcher->lock, &spins_briefly);
    dispatcher->policy = new_policy(*rules, cores);
    dispatcher->finished_pipe = finished_pipe;
    dispatcher->cores = each;
    for (; cores; cores--, each++) {
        *each = (struct core){.patience = {may_spin(), FREE_SPIN_NS}};
        each->worker = (struct worker){.state = IDLE, .caller_core = -1, .patience = &each->patience};
        free_core(dispatcher, each);
    }
    return dispatcher;
}

/* What Python says of a request. All that it points to must last until its ticket comes back. */
struct submission {
    const struct runner *runner;
    const struct profile *profile;
    void *const *data;
    const int64_t *values;
    double *seconds;
    int64_t ticket;
    double scale, deadline, target;
    int exact_cores;
};

/* False if there is no memory for it. */
bool dispatcher_submit(struct dispatcher *dispatcher, const struct submission *given) {
    struct batch *batch = malloc(sizeof *batch);
    if (!batch) return false;
    *batch = (struct batch){
        .request = {given->profile, given->scale, given->deadline, given->target,
                    given->exact_cores, .measures = given->seconds != NULL,
                    .device = given->runner->one_at_a_time ? given->runner : NULL},
        .runner = given->runner,
        .ticket = given->ticket,
        .data = given->data,
        .values = given->values,
        .seconds = given->seconds,
    };
    pthread_mutex_lock(&dispatcher->lock);
    policy_arrive(&dispatcher->policy, &batch->request);
    hand_out_blocks(dispatcher, NULL);
    pthread_mutex_unlock(&dispatcher->lock);
    return true;
}

/* Takes back a request, and returns true, unless it has begun. */
bool dispatcher_withdraw(struct dispatcher *dispatcher, int64_t ticket) {
    pthread_mutex_lock(&dispatcher->lock);
    struct request *request = dispatcher->policy.waiting;
    while (request && ((struct batch *)request)->ticket != ticket) request = request->next;
    bool withdrawn = request && !request->next_call;
    if (withdrawn) {
        policy_withdraw(&dispatcher->policy, request);
        free(request);
        hand_out_blocks(dispatcher, NULL);
    }
    pthread_mutex_unlock(&dispatcher->lock);
    return withdrawn;
}

void dispatcher_count(struct dispatcher *dispatcher, struct counts *counts) {
    pthread_mutex_lock(&dispatcher->lock);
    *counts = dispatcher->counts;
    counts->slowdown = policy_slowdown(&dispatcher->policy);
    pthread_mutex_unlock(&dispatcher->lock);
}

/* Ends every `dispatcher_work`. No request may be left. */
void dispatcher_close(struct dispatcher *dispatcher) {
    pthread_mutex_lock(&dispatcher->lock);
    dispatcher->closing = true;
    for (int i = 0; i < dispatcher->policy.cores; i++) wake(&dispatcher->cores[i]);
    pthread_mutex_unlock(&dispatcher->lock);
}

void dispatcher_free(struct dispatcher *dispatcher) {
    pthread_mutex_destroy(&dispatcher->lock);
    free(dispatcher->cores);
    free(dispatcher);
}
