/* Offers each plan to ONNX Runtime as a custom operator, whose kernels run on that program's pool.
 *
 * An operator takes its region's inputs and then all the weights, as bytes. ONNX Runtime hands over
 * a table of functions whose order never changes, so this needs none of its headers.
 */

/* The oldest API that has a parallel loop: that of ONNX Runtime 1.17. */
enum { ORT_API_VERSION = 17 };

/* A function that returns a status returns NULL if all went well. */
typedef struct ort_status ort_status;
union ort_function {
    ort_status *(*create_status)(int code, const char *message);
    ort_status *(*create_domain)(const char *name, void **domain);
    ort_status *(*add)(void *whole, const void *part);
    ort_status *(*get)(const void *of, void *found);
    ort_status *(*get_dimensions)(const void *info, int64_t *sizes, size_t rank);
    ort_status *(*get_attribute)(const void *info, const char *name, int64_t *value);
    ort_status *(*get_constant)(const void *info, size_t index, int *is_constant, void **value);
    ort_status *(*get_input)(const void *context, size_t index, void **value);
    ort_status *(*get_output)(void *context, size_t index, const int64_t *shape, size_t rank,
                              void **value);
    ort_status *(*parallel_for)(const void *context, void (*task)(void *, size_t), size_t tasks,
                                size_t batches, void *data);
    void (*release)(void *object);
};

/* Places in the table, named as in onnxruntime_c_api.h. */
enum {
    CreateStatus = 0,
    CreateCustomOpDomain = 26,
    CustomOpDomain_Add = 27,
    AddCustomOpDomain = 28,
    GetTensorMutableData = 51,
    GetDimensionsCount = 61,
    GetDimensions = 62,
    GetTensorTypeAndShape = 65,
    KernelInfoGetAttribute_int64 = 86,
    KernelContext_GetInput = 90,
    KernelContext_GetOutput = 91,
    ReleaseStatus = 93,
    ReleaseTensorTypeAndShapeInfo = 99,
    KernelInfoGetConstantInput_tensor = 249,
    KernelContext_ParallelFor = 274,
};
enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };

struct ort_api_base {
    const union ort_function *(*get_api)(uint32_t version);
};

struct ort_kernel {
    const union ort_function *api;
    struct engine *engine;
    size_t number;
};

/* OrtCustomOp, as far as its version 16 goes, and then what is ours. */
struct ort_operator {
    uint32_t version;
    void *old_create;
    const char *(*name)(const struct ort_operator *);
    const char *(*provider)(const struct ort_operator *);
    int (*input_type)(const struct ort_operator *, size_t);
    size_t (*input_count)(const struct ort_operator *);
    int (*output_type)(const struct ort_operator *, size_t);
    size_t (*output_count)(const struct ort_operator *);
    void *old_compute;
    void (*destroy)(struct ort_kernel *);
    int (*input_characteristic)(const struct ort_operator *, size_t);
    int (*output_characteristic)(const struct ort_operator *, size_t);
    int (*input_memory)(const struct ort_operator *, size_t);
    void *only_for_variadic_ports[4];
    ort_status *(*create)(const struct ort_operator *, const union ort_function *, const void *info,
                          struct ort_kernel **);
    ort_status *(*compute)(struct ort_kernel *, void *context);
    void *later_versions[8]; /* Null, in case an ONNX Runtime looks without asking the version. */
    const struct plan *plan;
    size_t number;
};

static _Thread_local double *const *recorded_times;

void trimfleet_record_times(double *const *seconds) { recorded_times = seconds; }

#define OR_RETURN(call)                 \
    do {                                \
        ort_status *status = (call);    \
        if (status) return status;      \
    } while (0)

#define WRONG_SHAPE "'%s' is not of the shape that was tuned for: "

/* A `live` tensor's sizes are left to trimfleet_measure. */
static const char *check_tuned_shape(const trimfleet_tensor *port, bool live, size_t rank,
                                     const int64_t *sizes) {
    if (rank != (size_t)port->rank)
        return fail(WRONG_SHAPE "its rank is %zu, not %d", port->name, rank, port->rank);
    for (size_t axis = 0; axis < rank && !live; axis++)
        if (sizes[axis] != port->shape[axis])
            return fail(WRONG_SHAPE "axis %zu has size %lld, not %lld", port->name, axis,
                        (long long)sizes[axis], (long long)port->shape[axis]);
    return NULL;
}

/* A tensor's sizes and data, if it has the rank of `port`, and unless it is `live` the same sizes.
 * ONNX Runtime has checked its type. */
static ort_status *data_of(const union ort_function *api, void *value, const trimfleet_tensor *port,
                           bool live, int64_t *sizes, void **data) {
    void *info;
    size_t rank = 0;
    OR_RETURN(api[GetTensorTypeAndShape].get(value, &info));
    ort_status *failed = api[GetDimensionsCount].get(info, &rank);
    if (!failed) failed = api[GetDimensions].get_dimensions(info, sizes, port->rank);
    api[ReleaseTensorTypeAndShapeInfo].release(info);
    OR_RETURN(failed);
    const char *problem = check_tuned_shape(port, live, rank, sizes);
    if (problem) return api[CreateStatus].create_status(ORT_INVALID_ARGUMENT, problem);
    return api[GetTensorMutableData].get(value, data);
}

static ort_status *weights_in(const union ort_function *api, void *value, const struct plan *plan,
                              void **weights) {
    int64_t size = plan->weight_bytes;
    trimfleet_tensor port = {"weights", TRIMFLEET_UINT8, 1, &size, 0, NULL};
    return data_of(api, value, &port, false, &(int64_t){0}, weights);
}

/* The operators share their weights, so only one has the checksum. The others have -1. */
static ort_status *verify_weights(const union ort_function *api, const void *info,
                                  const struct plan *plan) {
    void *value, *weights = NULL;
    int64_t crc;
    int is_constant;
    OR_RETURN(api[KernelInfoGetAttribute_int64].get_attribute(info, "weights_crc", &crc));
    if (crc < 0) return NULL;
    OR_RETURN(api[KernelInfoGetConstantInput_tensor].get_constant(info, plan->input_count,
                                                                  &is_constant, &value));
    if (is_constant) OR_RETURN(weights_in(api, value, plan, &weights));
    if (is_constant && crc32_of(weights, plan->weight_bytes) == crc) return NULL;
    return api[CreateStatus].create_status(
        ORT_FAIL, "weights.npz is damaged, or is another model's. " COPY_AGAIN);
}

static ort_status *create_kernel(const struct ort_operator *op, const union ort_function *api,
                                 const void *info, struct ort_kernel **made) {
    OR_RETURN(verify_weights(api, info, op->plan));
    struct ort_kernel *kernel = malloc(sizeof *kernel);
    if (!kernel) return api[CreateStatus].create_status(ORT_FAIL, "out of memory");
    kernel->api = api;
    kernel->number = op->number;
    /* No call gives the size of ONNX Runtime's pool, so loops have the tasks that were tuned. */
    const char *problem = trimfleet_attach(op->plan, NULL, op->plan->threads, &kernel->engine);
    if (problem) {
        free(kernel);
        return api[CreateStatus].create_status(ORT_FAIL, problem);
    }
    *made = kernel;
    return NULL;
}

static void destroy_kernel(struct ort_kernel *kernel) {
    if (kernel) trimfleet_detach(kernel->engine);
    free(kernel);
}

/* One run of an operator, which any of ONNX Runtime's threads may perform. */
struct ort_run {
    const struct ort_kernel *kernel;
    struct memory memory;
    double *seconds;
    ort_status *failure;
};

static void perform_for_ort(struct run run, void *argument) {
    struct ort_run *ours = argument;
    struct engine *engine = ours->kernel->engine;
    const char *problem = perform_all(engine, engine->plan, run, ours->memory, ours->seconds);
    if (problem) ours->failure = ours->kernel->api[CreateStatus].create_status(ORT_FAIL, problem);
}

static ort_status *run_on_ort_pool(struct ort_run run, void *ort_context) {
    const union ort_function *api = run.kernel->api;
    int threads = run.kernel->engine->threads;
    struct worker workers[threads];
    prepare_to_borrow(workers, threads - 1);
    struct borrowed borrowed = {workers, threads - 1, 0, perform_for_ort, &run, 0};
    ort_status *refused = api[KernelContext_ParallelFor].parallel_for(ort_context, borrowed_task,
                                                                      threads, 0, &borrowed);
    if (refused) api[ReleaseStatus].release(refused);
    if (!borrowed.begun) borrowed_task(&borrowed, 0);
    return run.failure;
}

static ort_status *compute(struct ort_kernel *kernel, void *ort_context) {
    const union ort_function *api = kernel->api;
    const struct plan *plan = kernel->engine->plan;
    void *value, *weights, *data[plan->input_count + plan->output_count];
    int64_t sizes[axes_before(plan, plan->input_count) + 1], *next = sizes;
    int64_t values[value_count(plan)];
    for (size_t i = 0; i < plan->input_count; next += plan->ports[i++].rank) {
        OR_RETURN(api[KernelContext_GetInput].get_input(ort_context, i, &value));
        OR_RETURN(data_of(api, value, &plan->ports[i], plan->sizing, next, &data[i]));
    }
    const char *problem = trimfleet_measure(plan, sizes, values);
    if (problem) return api[CreateStatus].create_status(ORT_INVALID_ARGUMENT, problem);
    OR_RETURN(api[KernelContext_GetInput].get_input(ort_context, plan->input_count, &value));
    OR_RETURN(weights_in(api, value, plan, &weights));
    for (size_t i = 0; i < plan->output_count; i++) {
        trimfleet_tensor port = port_at(plan, values, plan->input_count + i);
        OR_RETURN(
            api[KernelContext_GetOutput].get_output(ort_context, i, port.shape, port.rank, &value));
        OR_RETURN(api[GetTensorMutableData].get(value, &data[plan->input_count + i]));
    }
    /* A caller may bind one buffer to an input and to an output. */
    problem = check_overlaps(plan, data, values);
    if (problem) return api[CreateStatus].create_status(ORT_FAIL, problem);
    double *seconds = recorded_times ? recorded_times[kernel->number] : NULL;
    struct memory memory = {weights, data, values};
    return run_on_ort_pool((struct ort_run){kernel, memory, seconds, NULL}, ort_context);
}

static const char *operator_name(const struct ort_operator *op) { return op->plan->name; }

static const char *on_the_cpu(const struct ort_operator *op) { return (void)op, NULL; }

static int input_type(const struct ort_operator *op, size_t index) {
    return index < op->plan->input_count ? op->plan->ports[index].type : TRIMFLEET_UINT8;
}

static size_t input_count(const struct ort_operator *op) { return op->plan->input_count + 1; }

static int output_type(const struct ort_operator *op, size_t index) {
    return op->plan->ports[op->plan->input_count + index].type;
}

static size_t output_count(const struct ort_operator *op) { return op->plan->output_count; }

/* Every port is required, and is in the default memory. Both are numbered 0. */
static int as_usual(const struct ort_operator *op, size_t index) {
    return (void)op, (void)index, 0;
}

static ort_status *add_operator(const union ort_function *api, void *domain,
                                const struct plan *plan, size_t number) {
    struct ort_operator *op = malloc(sizeof *op);
    if (!op) return api[CreateStatus].create_status(ORT_FAIL, "out of memory");
    *op = (struct ort_operator){
        .version = 16, /* Later ones add only what this leaves out. */
        .name = operator_name,
        .provider = on_the_cpu,
        .input_type = input_type,
        .input_count = input_count,
        .output_type = output_type,
        .output_count = output_count,
        .destroy = destroy_kernel,
        .input_characteristic = as_usual,
        .output_characteristic = as_usual,
        .input_memory = as_usual,
        .create = create_kernel,
        .compute = compute,
        .plan = plan,
        .number = number,
    };
    return api[CustomOpDomain_Add].add(domain, op);
}

/* The operators and their domain must outlive every session, so they are never freed. */
void *trimfleet_register_operators(const struct plan *const *plans, const char *domain_name,
                                   void *options, const void *api_base) {
    const struct ort_api_base *base = api_base;
    const union ort_function *api = base->get_api(ORT_API_VERSION);
    if (!api)
        return base->get_api(1)[CreateStatus].create_status(
            ORT_FAIL, "a model that trimfleet has tuned needs ONNX Runtime 1.17 or later");
    if (!*plans) return NULL;
    void *domain;
    OR_RETURN(api[CreateCustomOpDomain].create_domain(domain_name, &domain));
    for (size_t number = 0; plans[number]; number++)
        OR_RETURN(add_operator(api, domain, plans[number], number));
    return api[AddCustomOpDomain].add(options, domain);
}
