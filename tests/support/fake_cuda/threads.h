/* Runs a kernel's grid on the calling thread, with a fiber for each thread of a block.
 *
 * Threads run in order, each until it has to wait, so a missing barrier gives wrong numbers.
 * Every other launch runs its blocks backwards, since a GPU promises no order. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "abi.h"

enum { MAX_THREADS = 1024, WARP = 32, MAX_SHARED = 232448, STACK = 512 << 10, GUARD = 64 << 10 };
enum state { READY, AT_EXCHANGE, AT_BARRIER, DONE };

struct launch {
    struct kernel *kernel;
    dim3 grid, block;
    unsigned shared_bytes;
    unsigned long arguments[MAX_PARAMETERS];
};

static struct fiber {
    jmp_buf registers; /* swapcontext would make a system call at every switch. */
    enum state state;
    dim3 index;
} fibers[MAX_THREADS], *fiber;
static unsigned fiber_count;
static jmp_buf scheduler;
static struct launch *running;
static unsigned long offered[WARP], delivered[WARP];

static void suspend(enum state state) {
    fiber->state = state;
    if (!_setjmp(fiber->registers)) _longjmp(scheduler, 1);
}

static void resume(void) {
    if (!_setjmp(scheduler)) _longjmp(fiber->registers, 1);
}

static void sync_block(void) { suspend(AT_BARRIER); }

static unsigned long exchange(unsigned long offer, unsigned from) {
    offered[(fiber - fibers) % WARP] = offer;
    suspend(AT_EXCHANGE);
    return delivered[from];
}

static void fiber_main(void) {
    for (;;) {
        suspend(DONE);
        running->kernel->run(running->arguments);
    }
}

/* Maps memory that is followed and preceded by pages that fault. Returns NULL if it cannot. */
static char *map_guarded(size_t size) {
    char *base = mmap(NULL, size + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return NULL;
    if (!mprotect(base + GUARD, size, PROT_READ | PROT_WRITE)) return base + GUARD;
    munmap(base, size + 2 * GUARD);
    return NULL;
}

static int add_fiber(void) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = map_guarded(STACK);
    /* Staggered, or the tops of all stacks would compete for the same cache sets. */
    context.uc_stack.ss_size = STACK - fiber_count % 64 * 64;
    if (!context.uc_stack.ss_sp) return 0;
    makecontext(&context, fiber_main, 0);
    fiber = &fibers[fiber_count++];
    if (!_setjmp(scheduler)) setcontext(&context);
    return 1;
}

static unsigned long volume(dim3 size) { return (unsigned long)size.x * size.y * size.z; }

static dim3 unflatten(unsigned long i, dim3 size) {
    return (dim3){i % size.x, i / size.x % size.y, i / size.x / size.y};
}

/* Runs a warp to the next barrier. Returns 0 if all its lanes have finished instead. */
static int run_warp(struct device *device, struct fiber *first, unsigned lanes) {
    for (;;) {
        int exchanging = 0, waiting = 0;
        for (unsigned lane = 0; lane < lanes; lane++) {
            fiber = first + lane;
            if (fiber->state == READY || fiber->state == AT_EXCHANGE) {
                device->thread = fiber->index;
                device->lane = lane;
                resume();
            }
            exchanging |= fiber->state == AT_EXCHANGE;
            waiting |= fiber->state == AT_BARRIER;
        }
        if (!exchanging) return waiting;
        memcpy(delivered, offered, sizeof offered);
    }
}

static void run_blocks(struct launch *launch) {
    static char untouched[1024]; /* As the memory after a block's share must stay. */
    static _Alignas(1024) char shared[MAX_SHARED + sizeof untouched];
    memset(untouched, 0xff, sizeof untouched);
    static unsigned long serial;
    struct device *device = launch->kernel->device;
    unsigned threads = volume(launch->block);
    *device = (struct device){.block_size = launch->block, .grid_size = launch->grid,
                              .dynamic_shared = shared,
                              .dynamic_shared_bytes = launch->shared_bytes,
                              .sync_block = sync_block, .exchange = exchange};
    for (unsigned i = 0; i < threads; i++) fibers[i].index = unflatten(i, launch->block);
    static unsigned long launches;
    unsigned long blocks = volume(launch->grid), backwards = launches++ % 2;
    for (unsigned long block = 0; block < blocks; block++) {
        device->block = unflatten(backwards ? blocks - 1 - block : block, launch->grid);
        device->block_serial = ++serial;
        memset(shared, 0xff, launch->shared_bytes + sizeof untouched);
        for (unsigned i = 0; i < threads; i++) fibers[i].state = READY;
        for (int waiting = 1; waiting;) {
            waiting = 0;
            for (unsigned i = 0; i < threads; i += WARP)
                waiting |= run_warp(device, fibers + i, threads - i < WARP ? threads - i : WARP);
            for (unsigned i = 0; i < threads; i++)
                if (fibers[i].state == AT_BARRIER) fibers[i].state = READY;
        }
        if (launch->shared_bytes && memcmp(shared + launch->shared_bytes, untouched, sizeof untouched))
            __builtin_trap();
    }
}

static const int fault_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, 0};
static struct sigaction host_actions[NSIG];
static pthread_t launcher;
static jmp_buf fault_exit;

static void on_fault(int number) {
    if (pthread_equal(pthread_self(), launcher)) _longjmp(fault_exit, 1);
    sigaction(number, &host_actions[number], NULL); /* Host code crashed, and now does so again. */
}

/* Returns 0 after a fault, which leaves the fibers unusable. Calls must not overlap. */
static int run_grid(struct launch *launch) {
    while (fiber_count < volume(launch->block))
        if (!add_fiber()) return 0;
    running = launch;
    launcher = pthread_self();

    /* The handler needs a stack of its own, since the fault may be a stack overflow. */
    static char handler_stack[64 << 10];
    stack_t host_stack;
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, &host_stack);
    struct sigaction action = {.sa_handler = on_fault, .sa_flags = SA_ONSTACK | SA_NODEFER};
    for (const int *s = fault_signals; *s; s++) sigaction(*s, &action, &host_actions[*s]);

    volatile int finished = 0;
    if (!_setjmp(fault_exit)) {
        run_blocks(launch);
        finished = 1;
    }

    for (const int *s = fault_signals; *s; s++) sigaction(*s, &host_actions[*s], NULL);
    sigaltstack(&host_stack, NULL);
    return finished;
}
