/* Lets TVM run the model. The library's Relax program calls the whole plan; or, if sizes or
 * branches depend on the data, the regions' plans and loop nests between them. */

/* TVM's own functions are there only in a process that has loaded it. */
static void *tvm_function(const char *name) {
    void *ffi = dlopen("libtvm_ffi.so", RTLD_NOW | RTLD_NOLOAD);
    return ffi ? dlsym(ffi, name) : NULL;
}

static int raise_in_tvm(const char *problem) {
    void (*set_error)(const char *, const char *) = tvm_function("TVMFFIErrorSetRaisedFromCStr");
    if (set_error) set_error("RuntimeError", problem);
    return -1;
}

static const struct dl_tensor *tensor_of(const struct any *arg) {
    size_t header = arg->type == TVM_TENSOR_OBJECT ? TVM_OBJECT_HEADER_BYTES : 0;
    return (const struct dl_tensor *)((const char *)arg->value + header);
}

/* The calling thread's count, or 0 until it is known. */
static _Thread_local int tvm_threads;

/* TVM calls this with a count. */
int __tvm_ffi_trimfleet_use_threads(void *unused, const struct any *args, int count,
                                    struct any *result) {
    (void)unused, (void)count, (void)result;
    intptr_t threads = (intptr_t)args[0].value;
    tvm_threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    return 0;
}

static int threads_for_tvm(int most_by_default) {
    if (!tvm_threads) {
        const char *asked = getenv("TVM_NUM_THREADS");
        int64_t threads = asked ? take_number(&asked) : 0;
        if (!threads && (threads = default_threads()) > most_by_default) threads = most_by_default;
        tvm_threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    }
    return tvm_threads;
}

static int loop_as_kernel(void *unused, const struct any *args, int count, struct any *result) {
    (void)unused, (void)count, (void)result;
    return launch_loop((loop_body *)tensor_of(&args[0])->data, tensor_of(&args[1])->data, 0);
}

static int launch_for_tvm(loop_body *body, void *captured) {
    void *data[] = {(void *)body, captured};
    int threads = threads_for_tvm(MOST_THREADS);
    const char *problem = trimfleet_call_kernel(loop_as_kernel, data, 2, threads);
    return problem ? raise_in_tvm(problem) : 0;
}

/* The program has checked each tensor's type and shape. The engine lasts as long as the process,
 * and each call brings its weights. */
int trimfleet_run_for_tvm(const struct plan *plan, _Atomic(struct engine *) *kept,
                          const struct any *args) {
    if (plan->sizing)
        return raise_in_tvm("TVM cannot run a model with ranges. Use trimfleet.runtime.load, the C "
                            "API or ONNX Runtime.");
    size_t ports = plan->input_count + plan->output_count;
    void *data[ports];
    for (size_t i = 0; i < ports; i++)
        data[i] = tensor_of(&args[i + (i >= plan->input_count)])->data;
    const struct dl_tensor *weights = tensor_of(&args[plan->input_count]);
    if (weights->rank != 1 || weights->bits != 8 || (size_t)*weights->shape < plan->weight_bytes)
        return raise_in_tvm("these are not the weights of this model. Pass those in the "
                            "weights.npz beside its model.so.");
    struct engine *engine = *kept;
    const char *problem = engine ? NULL : trimfleet_attach(plan, NULL, 1, &engine);
    if (problem) return raise_in_tvm(problem);
    *kept = engine;
    struct run run = on_own_pool(threads_for_tvm(plan->threads));
    problem = perform_all(engine, plan, run, (struct memory){weights->data, data, no_values}, NULL);
    return problem ? raise_in_tvm(problem) : 0;
}

/* TVM's code calls this before it returns a failure. The engine describes a plan's itself. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    if (context.scratch) return;
    void (*set_error)(const char *, const char **, int32_t) = tvm_function(__func__);
    if (set_error) set_error(kind, parts, count);
}
