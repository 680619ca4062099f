/* Drives the dispatcher, with more cores than the host has, by calls that a sanitiser can see into. */
#include "dispatcher.c"

#include <assert.h>

enum { CORES = 5, CALLS = 7, JOBS = 600, TASKS = 9 };

/* What each batch's calls did. Plain memory, so that a missing barrier shows as a race. */
static struct tally {
    int calls, runs[TASKS];
    bool begun, ended;
} tallies[JOBS + 1];
static struct tally *data[JOBS + 1];

static void count_task(void *tally, int task) { ((struct tally *)tally)->runs[task]++; }

static const char *begin(struct engine *engine, const int64_t *values, struct workspace **made) {
    (void)engine;
    struct tally *tally = (struct tally *)values;
    assert(!tally->begun);
    tally->begun = true;
    *made = (struct workspace *)tally;
    return NULL;
}

/* Every thirteenth batch runs out of memory. */
static const char *perform(struct engine *engine, struct workspace *workspace, void *const *ports,
                           const int64_t *values, const struct turn *turn) {
    (void)engine, (void)values;
    struct tally *tally = *ports;
    void *session = turn->session;
    assert(tally == (struct tally *)workspace && (int)turn->call == tally->calls++);
    turn->pool->parallel_for(&session, TASKS, count_task, tally);
    return (tally - tallies) % 13 == 0 && turn->call == 3 ? "failed" : NULL;
}

static void end(struct workspace *workspace) { ((struct tally *)workspace)->ended = true; }

static struct dispatcher *dispatcher;

static void *work(void *core) { return dispatcher_work(dispatcher, (intptr_t)core), NULL; }

static void run_with(struct rules rules) {
    double elapsed[CORES][CALLS + 1];
    for (int cores = 1; cores <= CORES; cores++)
        for (int call = 0; call <= CALLS; call++) elapsed[cores - 1][call] = 1e-5 * call / cores;
    struct profile profile = {.calls = CALLS, .cores = CORES, .elapsed = elapsed[0]};
    struct runner runner = {(struct engine *)&runner, begin, perform, end, NULL, NULL, false};
    int pipes[2], expected = 0;
    pthread_t threads[CORES];
    memset(tallies, 0, sizeof tallies);
    assert(!pipe(pipes) && (dispatcher = dispatcher_new(&rules, CORES, pipes[1])));
    for (intptr_t i = 0; i < CORES; i++) assert(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (int ticket = 1; ticket <= JOBS; ticket++) {
        double target = 3e-5 * (1 + ticket * 7 % 40);
        data[ticket] = &tallies[ticket];
        struct submission given = {&runner, &profile, (void **)&data[ticket], (int64_t *)data[ticket],
                                   NULL, ticket, 1, now_s() + target, target, ticket % 50 ? 0 : 3};
        assert(dispatcher_submit(dispatcher, &given));
        expected += ticket % 10 != 5 || !dispatcher_withdraw(dispatcher, ticket);
        if (ticket % 4 == 0) usleep(ticket % 3 * 150);
    }
    for (int64_t ticket; expected--;) {
        assert(read(pipes[0], &ticket, sizeof ticket) == sizeof ticket);
        struct tally *tally = &tallies[llabs(ticket)];
        assert((ticket < 0) == (ticket % 13 == 0));
        assert(tally->ended && tally->calls == (ticket < 0 ? 4 : CALLS));
        for (int task = 0; task < TASKS; task++) assert(tally->runs[task] == tally->calls);
    }
    dispatcher_close(dispatcher);
    for (int i = 0; i < CORES; i++) pthread_join(threads[i], NULL);
    assert(dispatcher->idle_count == CORES);
    dispatcher_free(dispatcher);
}

int main(void) {
    run_with((struct rules){0, true, true, true, true});
    run_with((struct rules){1, false, true, false, true});
    run_with((struct rules){0});
    puts("passed");
}
