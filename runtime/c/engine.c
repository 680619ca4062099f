/* Runs a plan's calls, and gives its kernels their threads and their scratch memory. */
#include <sys/mman.h>

enum { ALIGNMENT = 64, HUGE_PAGE_BYTES = 2 << 20 };
/* After so many runs in a row that need less than half of it, memory is given back. */
enum { PATIENCE = 256 };

/* Kernels free scratch memory in the reverse order of asking, so a task's blocks form a stack.
 * They are kept for the next call, and grow to the largest size that was asked for. */
struct block {
    struct block *above;
    void *memory;
    size_t bytes;
    bool in_use;
};

/* What one run needs to itself. A run takes one that is free, so memory grows with the number of
 * runs at one time, and not with the number of threads that ever called. */
struct workspace {
    struct workspace *next;
    atomic_bool busy;
    void *arena;
    size_t arena_bytes, most_used;
    int small_runs;
    struct block *scratch[MOST_THREADS];
};

struct engine {
    const struct plan *plan;
    const void *weights;
    int threads;
    _Atomic(struct workspace *) workspaces;
};

struct run {
    const struct pool *pool;
    void *session;
    struct workspace *workspace;
    int threads;
    bool serial; /* For the call that is under way. */
};

/* Kernels pass their hooks no context. Within a task `run` is NULL, and loops are serial. Both are
 * NULL in a loop nest that TVM's virtual machine calls between two plans. */
struct context {
    struct run *run;
    struct block **scratch;
};
static _Thread_local struct context context;

static void *allocate(size_t bytes) {
    void *memory;
    bool huge = bytes >= HUGE_PAGE_BYTES;
    if (posix_memalign(&memory, huge ? HUGE_PAGE_BYTES : ALIGNMENT, bytes ? bytes : 1)) return NULL;
    if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

/* `free` alone may keep even many megabytes in the heap. */
static void release(void *memory, size_t bytes) {
    if (memory && bytes >= HUGE_PAGE_BYTES)
        madvise(memory, bytes - bytes % HUGE_PAGE_BYTES, MADV_DONTNEED);
    free(memory);
}

/* Pages that are never touched cost nothing, and growing in such steps is rare. */
static size_t with_room_to_grow(size_t bytes) {
    size_t room = ALIGNMENT;
    while (room < bytes && room <= SIZE_MAX / 2) room *= 2;
    return room < bytes ? bytes : room;
}

static void *take_scratch(int device_type, int device, uint64_t bytes, int code, int bits) {
    (void)device_type, (void)device, (void)code, (void)bits;
    struct block **place = context.scratch;
    if (!place) return allocate(bytes);
    while (*place && (*place)->in_use) place = &(*place)->above;
    if (!*place && !(*place = calloc(1, sizeof **place))) return NULL;
    struct block *block = *place;
    if (!block->memory || block->bytes < bytes) {
        release(block->memory, block->bytes);
        block->bytes = block->bytes ? with_room_to_grow(bytes) : bytes;
        block->memory = allocate(block->bytes);
    }
    block->in_use = block->memory != NULL;
    return block->memory;
}

static int return_scratch(int device_type, int device, void *memory) {
    (void)device_type, (void)device;
    if (!context.scratch) {
        free(memory);
        return 0;
    }
    for (struct block *block = *context.scratch; block; block = block->above)
        if (block->memory == memory) block->in_use = false;
    return 0;
}

/* TVM's form of a parallel loop: each task works out its own part from its number. */
struct task_group {
    void *barrier;
    int32_t tasks;
};
typedef int loop_body(int task, struct task_group *group, void *captured);
struct launch {
    loop_body *body;
    void *captured;
    struct block **scratch;
    struct task_group group;
    atomic_bool failed;
};

static void run_task(void *data, int task) {
    struct launch *launch = data;
    struct context outer = context;
    context = (struct context){NULL, launch->scratch + task};
    if (launch->body(task, &launch->group, launch->captured)) launch->failed = true;
    context = outer;
}

/* Kernels that divide their own work ask this how many tasks a loop will have. */
int trimfleet_threads(void) {
    return context.run && !context.run->serial ? context.run->threads : 1;
}

/* A kernel calls this if its live sizes are too small to be worth the other threads. */
int trimfleet_stay_serial(void) {
    if (context.run) context.run->serial = true;
    return 0;
}

static int launch_for_tvm(loop_body *body, void *captured);

static int launch_loop(loop_body *body, void *captured, int wanted_tasks) {
    (void)wanted_tasks;
    if (!context.scratch) return launch_for_tvm(body, captured);
    struct run *run = context.run;
    if (trimfleet_threads() == 1) return body(0, &(struct task_group){NULL, 1}, captured);
    struct launch launch = {body, captured, run->workspace->scratch, {NULL, run->threads}, false};
    run->pool->parallel_for(&run->session, run->threads, run_task, &launch);
    return launch.failed ? -1 : 0;
}

/* The names under which TVM's code looks for these. */
int (*__TVMBackendParallelLaunch)(loop_body *, void *, int) = launch_loop;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_scratch;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = return_scratch;

static struct workspace *take_workspace(struct engine *engine) {
    struct workspace *workspace = engine->workspaces;
    for (; workspace; workspace = workspace->next)
        if (!atomic_exchange(&workspace->busy, true)) return workspace;
    if (!(workspace = calloc(1, sizeof *workspace))) return NULL;
    workspace->busy = true;
    workspace->next = engine->workspaces;
    while (!atomic_compare_exchange_weak(&engine->workspaces, &workspace->next, workspace)) {}
    return workspace;
}

static void free_scratch(struct workspace *workspace) {
    for (int task = 0; task < MOST_THREADS; task++) {
        for (struct block *block; (block = workspace->scratch[task]); free(block)) {
            workspace->scratch[task] = block->above;
            release(block->memory, block->bytes);
        }
    }
}

/* False if there is no memory for it. */
static bool fit_arena(struct workspace *workspace, size_t bytes) {
    if (bytes > workspace->most_used) workspace->most_used = bytes;
    workspace->small_runs = bytes < workspace->most_used / 2 ? workspace->small_runs + 1 : 0;
    bool shrinks = workspace->small_runs > PATIENCE;
    if (workspace->arena && bytes <= workspace->arena_bytes && !shrinks) return true;
    if (shrinks) free_scratch(workspace);
    workspace->most_used = bytes;
    workspace->small_runs = 0;
    release(workspace->arena, workspace->arena_bytes);
    workspace->arena_bytes = workspace->arena_bytes ? with_room_to_grow(bytes) : bytes;
    return (workspace->arena = allocate(workspace->arena_bytes));
}

/* What the operands of one run lie in. */
struct memory {
    const void *weights;
    void *const *data;
    const int64_t *values;
};

static int perform(const struct call *call, char *arena, struct memory memory) {
    struct dl_tensor tensors[call->operand_count];
    struct any args[call->operand_count], result = {0};
    for (int i = 0; i < call->operand_count; i++) {
        struct operand operand = call->operands[i];
        char *base = operand.base == ARENA     ? arena
                     : operand.base == WEIGHTS ? (char *)memory.weights
                     : operand.base == VALUES  ? (char *)memory.values
                                               : memory.data[operand.base - FIRST_PORT];
        tensors[i] = (struct dl_tensor){
            .data = base + operand.offset + memory.values[operand.further],
            .shape = memory.values + operand.shape,
        };
        args[i] = (struct any){TVM_TENSOR_POINTER, 0, &tensors[i]};
    }
    return call->kernel(NULL, args, call->operand_count, &result);
}

static struct run on_own_pool(int threads) {
    return (struct run){trimfleet_pool_1, NULL, NULL, threads, false};
}

void trimfleet_end_1(struct workspace *workspace) {
    atomic_store_explicit(&workspace->busy, false, memory_order_release);
}

static const char *begin_run(struct engine *engine, const struct plan *plan, const int64_t *values,
                             struct workspace **made) {
    size_t bytes = plan->sizing ? (size_t)values[plan->sizing->arena] : plan->arena_bytes;
    if (!(*made = take_workspace(engine))) return fail("out of memory");
    if (fit_arena(*made, bytes)) return NULL;
    trimfleet_end_1(*made);
    *made = NULL;
    return fail("out of memory: a run needs %zu bytes", bytes);
}

static const char *perform_in(struct run *run, const struct call *call, const char *name,
                              struct memory memory) {
    run->serial = false;
    context = (struct context){run, run->workspace->scratch};
    int failed = perform(call, run->workspace->arena, memory);
    context = (struct context){NULL, NULL};
    if (!failed) return NULL;
    free_scratch(run->workspace);
    return fail("out of memory in the kernel %s", name);
}

static const char *perform_all(struct engine *engine, const struct plan *plan, struct run run,
                               struct memory memory, double *seconds) {
    const char *problem = begin_run(engine, plan, memory.values, &run.workspace);
    if (problem) return problem;
    for (size_t i = 0; i < plan->call_count && !problem; i++) {
        if (memory.values[plan->calls[i].unless]) continue;
        int64_t began = seconds ? now_ns() : 0;
        problem = perform_in(&run, &plan->calls[i], plan->call_names[i], memory);
        if (seconds) seconds[i] = (now_ns() - began) / 1e9;
    }
    run.pool->finish(run.session);
    trimfleet_end_1(run.workspace);
    return problem;
}

static struct memory memory_of(struct engine *engine, void *const *data, const int64_t *values) {
    return (struct memory){engine->weights, data, engine->plan->sizing ? values : no_values};
}

const char *trimfleet_execute(struct engine *engine, void *const *data, double *seconds,
                              const int64_t *values) {
    struct memory memory = memory_of(engine, data, values);
    return perform_all(engine, engine->plan, on_own_pool(engine->threads), memory, seconds);
}

const char *trimfleet_begin_1(struct engine *engine, const int64_t *values,
                              struct workspace **made) {
    return begin_run(engine, engine->plan, values, made);
}

const char *trimfleet_perform_1(struct engine *engine, struct workspace *workspace,
                                void *const *data, const int64_t *values, const struct turn *turn) {
    struct memory memory = memory_of(engine, data, values);
    struct call call = engine->plan->calls[turn->call];
    if (memory.values[call.unless]) return NULL;
    if (turn->kernel) call.kernel = turn->kernel;
    const struct pool *pool = turn->pool ? turn->pool : trimfleet_pool_1;
    int threads = turn->threads < MOST_THREADS ? turn->threads : MOST_THREADS;
    struct run run = {pool, turn->session, workspace, threads, false};
    const char *problem = perform_in(&run, &call, engine->plan->call_names[turn->call], memory);
    pool->finish(run.session);
    return problem;
}

const char *trimfleet_call_with_shapes(kernel_function *kernel, void *const *data, int count,
                                       int threads, const int64_t *values, const int64_t *shapes) {
    static const struct plan no_arena;
    static struct engine shared = {.plan = &no_arena};
    static const char *const name = "that was called";
    struct operand operands[count];
    for (int i = 0; i < count; i++)
        operands[i] = (struct operand){.base = FIRST_PORT + i, .shape = shapes ? shapes[i] : 0};
    struct call call = {kernel, count, operands, 0};
    struct plan plan = {.call_count = 1, .call_names = &name, .calls = &call};
    if (threads > MOST_THREADS) threads = MOST_THREADS;
    struct memory memory = {NULL, data, values};
    return perform_all(&shared, &plan, on_own_pool(threads), memory, NULL);
}

const char *trimfleet_call_kernel(kernel_function *kernel, void *const *data, int count,
                                  int threads) {
    return trimfleet_call_with_shapes(kernel, data, count, threads, no_values, NULL);
}

static int default_threads(void) {
    struct cores cores = own_cores();
    int quota = quota_cores();
    return count_of(&cores) < quota ? count_of(&cores) : quota;
}

const char *trimfleet_attach(const struct plan *plan, const void *weights, int threads,
                             struct engine **made) {
    for (const char *const *flag = plan->cpu_flags; *flag; flag++)
        if (!cpu_has(*flag))
            return fail("the model needs CPU instructions that this machine lacks (%s). Tune it on "
                        "this kind of machine.", *flag);
    if (!threads && (threads = default_threads()) > plan->threads) threads = plan->threads;
    if (!(*made = calloc(1, sizeof **made))) return fail("out of memory");
    (*made)->plan = plan;
    (*made)->weights = weights;
    (*made)->threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    return NULL;
}

void trimfleet_detach(struct engine *engine) {
    for (struct workspace *workspace; (workspace = engine->workspaces); free(workspace)) {
        engine->workspaces = workspace->next;
        free_scratch(workspace);
        release(workspace->arena, workspace->arena_bytes);
    }
    free(engine);
}
