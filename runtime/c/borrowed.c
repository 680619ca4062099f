/* Makes another pool's threads our workers for the length of one run.
 *
 * A loop on that pool may cost microseconds more than one on ours, and deals its tasks to other
 * threads each time. So the whole run is one loop there. The first of its tasks to begin performs
 * the run, and those that begin meanwhile help. No task waits for one that has not begun.
 */

struct borrowed {
    struct worker *workers;
    int count;
    atomic_int begun;
    void (*perform)(struct run run, void *data);
    void *data;
    int loops;
};

/* A worker whose thread has not come yet may come during the loop. But the pool may also be smaller
 * than the model was tuned for, so after the first loop only one such worker is dealt a task. */
static void borrowed_parallel_for(void **session, int tasks, task_function *function, void *data) {
    struct borrowed *borrowed = *session;
    struct worker *helpers[MOST_THREADS];
    int helping = tasks - 1 < borrowed->count ? tasks - 1 : borrowed->count;
    int expected = borrowed->loops++ ? borrowed->begun : helping;
    if (helping > expected) helping = expected;
    for (int i = 0; i < helping; i++) helpers[i] = &borrowed->workers[i];
    share_loop(helpers, helping, helping + 1, tasks, function, data);
}

static void borrowed_finish(void *session) { (void)session; }

/* Also turns away the threads that have not come yet. */
static void give_back(struct borrowed *borrowed) {
    for (int i = 0; i < borrowed->count; i++) {
        struct worker *worker = &borrowed->workers[i];
        worker->loop.function = NULL;
        announce(worker, OFFERED, &worker->asleep);
    }
}

/* What the other pool is to call `count + 1` times. */
static void borrowed_task(void *argument, size_t task) {
    static const struct pool pool = {borrowed_parallel_for, borrowed_finish};
    struct borrowed *borrowed = argument;
    int number = borrowed->begun++;
    (void)task;
    if (number == 0) {
        struct run run = {&pool, borrowed, NULL, borrowed->count + 1, false};
        borrowed->perform(run, borrowed->data);
        give_back(borrowed);
    } else if (number <= borrowed->count) {
        take_offers(&borrowed->workers[number - 1]);
    }
}

/* They wait as the workers of a busy team do, and stay on the cores that their own pool chose. */
static void prepare_to_borrow(struct worker *workers, int count) {
    static const struct patience busy = {.spins = true, .callers = 1};
    for (int i = 0; i < count; i++)
        workers[i] = (struct worker){.state = IDLE, .caller_core = -1, .patience = &busy};
}
