/* An execution plan, as the compiler writes it, and the engine that runs one.
 *
 * Python and the libraries of other releases use the engine too. A change to its functions, or to
 * `struct plan`, needs a new number in the name of `trimfleet_plan_2`.
 */
#ifndef TRIMFLEET_PLAN_H
#define TRIMFLEET_PLAN_H

#include "model.h"

/* A kernel has TVM's calling convention. Of each tensor it reads only the address; a loop nest
 * with live sizes also reads the shape. */
struct any {
    int32_t type, padding;
    void *value;
};
typedef int kernel_function(void *unused, const struct any *args, int count, struct any *result);

/* With ranges, each run has a list of values: zero, its symbols, and the result of each step.
 * Everything that depends on the sizes is given by its place in that list. */
enum { NUMBER, ADD, MULTIPLY, DIVIDE, LEAST, GREATEST };
struct step {
    int operation;
    int64_t first, second; /* Places, except that a NUMBER is `first` itself. */
};

/* Of an input. `name` is NULL if its size is fixed. */
struct axis {
    const char *name;
    int64_t low, high;
};

struct requirement {
    size_t value; /* It must be zero. */
    const char *text;
};

struct sizing {
    size_t value_count;
    const size_t *ports;     /* Where each one's sizes begin. Its bytes follow them. */
    const struct axis *axes; /* Those of all the inputs, in a row. */
    size_t symbol_count;
    const size_t *symbols; /* Each one's place in that row. */
    const struct step *steps;
    const struct requirement *requirements; /* One without text ends the list. */
    size_t arena;
};

/* An operand lies `offset` bytes, and the value `further`, into the arena, the weights, the values,
 * or an input or output. A loop nest reads its sizes from the value `shape` on. */
enum { ARENA, WEIGHTS, VALUES, FIRST_PORT };
struct operand {
    size_t base, offset, further, shape;
};

struct call {
    kernel_function *kernel;
    int operand_count;
    const struct operand *operands;
    size_t unless; /* It is left out if this value is not zero. */
};

struct plan {
    size_t input_count, output_count;
    const trimfleet_tensor *ports; /* The inputs, then the outputs. */
    size_t weight_bytes;
    size_t call_count;
    const char *const *call_names;
    const struct call *calls;
    size_t arena_bytes;
    int threads;
    const char *const *cpu_flags; /* As /proc/cpuinfo spells them. NULL ends the list. */
    const char *name;             /* Of the operator by which ONNX Runtime runs it. */
    const struct sizing *sizing;  /* NULL if all sizes are fixed. Else `ports` are a sample's. */
};

/* A plan with its weights. A function that returns text returns NULL, or why it failed. */
struct engine;
typedef const struct plan *plan_function(void);
typedef const char *attach_function(const struct plan *, const void *weights, int threads,
                                    struct engine **made);
/* `data` has an address for each port. `seconds` is NULL, or gets the time of each call. `values`
 * are from trimfleet_measure, and are not read for fixed sizes. */
typedef const char *execute_function(struct engine *, void *const *data, double *seconds,
                                     const int64_t *values);
typedef void detach_function(struct engine *);

/* The plan of the whole model. NULL if only its regions have plans. */
plan_function trimfleet_plan_2;
/* The same for libraries from before ranges, whose `struct plan` ends before `sizing` and whose
 * runs pass no `values`. A model with ranges lacks it, so that they refuse the model. */
plan_function trimfleet_plan_1;
/* Each of the library's plans by its number, and NULL for the number after the last. */
const struct plan *trimfleet_entry_1(size_t number);
/* Fills a run's `values`, if the plan takes inputs of these `sizes`, which are all in a row. */
const char *trimfleet_measure(const struct plan *plan, const int64_t *sizes, int64_t *values);
attach_function trimfleet_attach;
execute_function trimfleet_execute;
detach_function trimfleet_detach;

/* A pool runs each task once, in any order, perhaps one after another. `session` is what the
 * pool keeps for one run, and is given to `finish` when the run is over. */
typedef void task_function(void *data, int task);
struct pool {
    void (*parallel_for)(void **session, int tasks, task_function *function, void *data);
    void (*finish)(void *session);
};

/* A server performs a run call by call. Between two calls the run may rest, and go on in another
 * thread. Its workspace is its own from `begin` until `end`. */
struct workspace;
struct turn {
    size_t call;
    kernel_function *kernel; /* A version of the call's own kernel, or NULL for that. */
    const struct pool *pool; /* NULL for the process's. */
    void *session;
    int threads;
};
typedef const char *begin_function(struct engine *, const int64_t *values, struct workspace **made);
typedef const char *perform_function(struct engine *, struct workspace *, void *const *data,
                                     const int64_t *values, const struct turn *);
typedef void end_function(struct workspace *);
begin_function trimfleet_begin_1;
perform_function trimfleet_perform_1;
end_function trimfleet_end_1;

/* A version of the kernel of one of the whole model's calls, counted from 1. NULL if it has no such.
 * Only a model that was tuned with versions has this function. */
typedef kernel_function *version_function(size_t call, int version);
version_function trimfleet_version_1;

/* Runs one kernel as a plan would, on the same pool. Candidates are timed through this. */
const char *trimfleet_call_kernel(kernel_function *kernel, void *const *data, int count,
                                  int threads);
/* The same for a loop nest, whose operands' shapes begin at these places among the `values`. */
const char *trimfleet_call_with_shapes(kernel_function *kernel, void *const *data, int count,
                                       int threads, const int64_t *values, const int64_t *shapes);

/* Runs a plan for TVM's virtual machine, which passes the inputs, the weights and the outputs.
 * `kept` is where the plan's engine stays between calls. It begins as NULL. */
int trimfleet_run_for_tvm(const struct plan *plan, _Atomic(struct engine *) *kept,
                          const struct any *args);

/* Adds plans to ONNX Runtime's session options, as operators of `domain`. NULL ends the list. */
void *trimfleet_register_operators(const struct plan *const *plans, const char *domain,
                                   void *options, const void *api_base);

/* While this thread runs a session, the plan of each number writes the time of its calls to
 * `seconds[number]`. NULL ends that. */
void trimfleet_record_times(double *const *seconds);

#endif
