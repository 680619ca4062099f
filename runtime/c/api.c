/* The functions of model.h. A model runs on its own library's engine, which may not be this. */

#define TUNED_FOR "the model was tuned for"

struct trimfleet_model {
    struct folder folder;
    const struct plan *plan;
    struct plan older_plan; /* What `plan` points to, if the library is from before ranges. */
    struct engine *engine;
    execute_function *execute;
    detach_function *detach;
};

static const struct element_type {
    const char *name;
    size_t bytes;
} element_types[] = {
    [TRIMFLEET_FLOAT32] = {"float32", 4},   [TRIMFLEET_UINT8] = {"uint8", 1},
    [TRIMFLEET_INT8] = {"int8", 1},         [TRIMFLEET_UINT16] = {"uint16", 2},
    [TRIMFLEET_INT16] = {"int16", 2},       [TRIMFLEET_INT32] = {"int32", 4},
    [TRIMFLEET_INT64] = {"int64", 8},       [TRIMFLEET_BOOL] = {"bool", 1},
    [TRIMFLEET_FLOAT16] = {"float16", 2},   [TRIMFLEET_FLOAT64] = {"float64", 8},
    [TRIMFLEET_UINT32] = {"uint32", 4},     [TRIMFLEET_UINT64] = {"uint64", 8},
};

static struct element_type element_type(int32_t type) {
    bool known = (size_t)type < COUNT_OF(element_types) && element_types[type].name;
    return known ? element_types[type] : (struct element_type){"of an unknown type", 0};
}

/* The text of another library's error, made this one's. */
static void keep_error(const char *problem) {
    if (problem != trimfleet_last_error()) fail("%s", problem);
}

int trimfleet_api_version(void) { return TRIMFLEET_API_VERSION; }

static const char *open_model(trimfleet_model *model, const char *path, int threads,
                              unsigned flags) {
    if (!path) return fail("the folder is NULL");
    if (threads < 0) return fail("threads is %d. Give 0 for the default, or a count.", threads);
    if (flags & ~TRIMFLEET_TRUST_WEIGHTS)
        return fail("the flags %#x are unknown. Give 0 or TRIMFLEET_TRUST_WEIGHTS.", flags);
    const char *problem = open_folder(&model->folder, path, !(flags & TRIMFLEET_TRUST_WEIGHTS));
    if (problem) return problem;
    void *library = model->folder.library;
    plan_function *current = dlsym(library, "trimfleet_plan_2");
    plan_function *plan = current ? current : dlsym(library, "trimfleet_plan_1");
    if (!plan)
        return fail("%s is from a later trimfleet than the model.so that this program is linked "
                    "with. Link with that folder's model.so.", path);
    attach_function *attach = dlsym(library, "trimfleet_attach");
    if (!(model->plan = plan()))
        return fail("parts of the model in %s stay ONNX. Run its model.onnx in ONNX Runtime, with "
                    "model.so as the library of custom operators.", path);
    if (!current)
        model->plan = memcpy(&model->older_plan, model->plan, offsetof(struct plan, sizing));
    model->execute = dlsym(library, "trimfleet_execute");
    model->detach = dlsym(library, "trimfleet_detach");
    const char *weights = (const char *)model->folder.weights_file + WEIGHTS_OFFSET;
    return attach(plan(), weights, threads, &model->engine);
}

trimfleet_model *trimfleet_open(const char *folder, int threads, unsigned flags) {
    trimfleet_model *model = calloc(1, sizeof *model);
    const char *problem = model ? open_model(model, folder, threads, flags) : fail("out of memory");
    if (!problem) return model;
    keep_error(problem);
    trimfleet_close(model);
    return NULL;
}

void trimfleet_close(trimfleet_model *model) {
    if (!model) return;
    if (model->engine) model->detach(model->engine);
    close_folder(&model->folder);
    free(model);
}

size_t trimfleet_input_count(const trimfleet_model *model) {
    return model ? model->plan->input_count : 0;
}

size_t trimfleet_output_count(const trimfleet_model *model) {
    return model ? model->plan->output_count : 0;
}

const trimfleet_tensor *trimfleet_input(const trimfleet_model *model, size_t index) {
    if (index < trimfleet_input_count(model)) return &model->plan->ports[index];
    fail("the model has no input %zu: it has %zu, numbered from 0", index,
         trimfleet_input_count(model));
    return NULL;
}

const trimfleet_tensor *trimfleet_output(const trimfleet_model *model, size_t index) {
    if (index < trimfleet_output_count(model))
        return &model->plan->ports[model->plan->input_count + index];
    fail("the model has no output %zu: it has %zu, numbered from 0", index,
         trimfleet_output_count(model));
    return NULL;
}

int trimfleet_input_range(const trimfleet_model *model, size_t index, int axis, int64_t *low,
                          int64_t *high) {
    const trimfleet_tensor *port = trimfleet_input(model, index);
    if (!port) return -1;
    if (axis < 0 || axis >= port->rank)
        return fail("input '%s' has no axis %d: its rank is %d", port->name, axis, port->rank), -1;
    const struct plan *plan = model->plan;
    struct axis found = {NULL, port->shape[axis], port->shape[axis]};
    if (plan->sizing) found = plan->sizing->axes[axes_before(plan, index) + axis];
    if (low) *low = found.low;
    if (high) *high = found.high;
    return 0;
}

size_t trimfleet_bytes(const trimfleet_tensor *tensor) {
    if (!tensor || tensor->rank < 0 || (tensor->rank && !tensor->shape)) return 0;
    size_t bytes = element_type(tensor->type).bytes;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) return 0;
    return bytes;
}

static const char *check_kind(const char *kind, const trimfleet_tensor *port,
                              const trimfleet_tensor *given) {
    const char *name = port->name;
    struct element_type type = element_type(port->type);
    if (given->name && given->name != name && strcmp(given->name, name))
        return fail("%s '%s' was given in the place of '%s'. Give the %ss in the model's order.",
                    kind, given->name, name, kind);
    if (given->type != port->type)
        return fail("%s '%s' is %s, but must be %s", kind, name, element_type(given->type).name,
                    type.name);
    if (given->rank != port->rank || (port->rank && !given->shape))
        return fail("%s '%s' must have a shape of %d axes", kind, name, port->rank);
    return NULL;
}

static const char *check_shape(const char *kind, const char *why, const trimfleet_tensor *port,
                               const trimfleet_tensor *given) {
    for (int axis = 0; axis < port->rank; axis++)
        if (given->shape[axis] != port->shape[axis])
            return fail("%s '%s' has size %lld on axis %d, but %s %lld", kind, port->name,
                        (long long)given->shape[axis], axis, why, (long long)port->shape[axis]);
    return NULL;
}

static const char *measure_inputs(const struct plan *plan, const trimfleet_tensor *inputs,
                                  int64_t *values) {
    int64_t sizes[axes_before(plan, plan->input_count) + 1], *next = sizes;
    for (size_t i = 0; i < plan->input_count; i++) {
        const trimfleet_tensor *port = &plan->ports[i];
        const char *problem = check_kind("input", port, &inputs[i]);
        if (!problem && !plan->sizing) problem = check_shape("input", TUNED_FOR, port, &inputs[i]);
        if (problem) return problem;
        for (int axis = 0; axis < port->rank; axis++) *next++ = inputs[i].shape[axis];
    }
    return trimfleet_measure(plan, sizes, values);
}

int trimfleet_output_for(const trimfleet_model *model, const trimfleet_tensor *inputs,
                         size_t input_count, size_t index, int64_t *shape,
                         trimfleet_tensor *output) {
    if (!trimfleet_output(model, index)) return -1;
    const struct plan *plan = model->plan;
    if ((inputs ? input_count : 0) != plan->input_count)
        return fail("the model takes %zu inputs, but was given %zu", plan->input_count,
                    inputs ? input_count : 0), -1;
    if (!output || (!shape && trimfleet_output(model, index)->rank))
        return fail("the argument `shape` or `output` is NULL"), -1;
    int64_t values[value_count(plan)];
    if (measure_inputs(plan, inputs, values)) return -1;
    *output = port_at(plan, values, plan->input_count + index);
    for (int axis = 0; axis < output->rank; axis++) shape[axis] = output->shape[axis];
    output->shape = shape;
    return 0;
}

static const char *check_output(const struct plan *plan, const trimfleet_tensor *port,
                                const trimfleet_tensor *given) {
    const char *problem = check_kind("output", port, given);
    const char *why = plan->sizing ? "these inputs make it" : TUNED_FOR;
    return problem ? problem : check_shape("output", why, port, given);
}

static const char *check_data(const char *kind, const trimfleet_tensor *port,
                              const trimfleet_tensor *given) {
    const char *name = port->name;
    struct element_type type = element_type(port->type);
    if (given->bytes < port->bytes)
        return fail("%s '%s' has %zu bytes, but needs %zu", kind, name, given->bytes, port->bytes);
    if (port->bytes && !given->data) return fail("%s '%s' has no data (NULL)", kind, name);
    if ((uintptr_t)given->data % type.bytes)
        return fail("%s '%s' must be aligned to %zu bytes", kind, name, type.bytes);
    return NULL;
}

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
           (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Kernels may write an output while they still read their inputs, and may write it twice. */
static const char *check_overlaps(const struct plan *plan, void *const *data,
                                  const int64_t *values) {
    for (size_t i = plan->input_count; i < plan->input_count + plan->output_count; i++)
        for (size_t j = 0; j < i; j++)
            if (overlap(data[i], port_at(plan, values, i).bytes, data[j],
                        port_at(plan, values, j).bytes))
                return fail("output '%s' overlaps '%s'. Give it memory of its own.",
                            plan->ports[i].name, plan->ports[j].name);
    return NULL;
}

static const char *run_model(trimfleet_model *model, const trimfleet_tensor *inputs,
                             size_t input_count, const trimfleet_tensor *outputs,
                             size_t output_count) {
    if (!model) return fail("the model is NULL");
    const struct plan *plan = model->plan;
    if (!inputs) input_count = 0;
    if (!outputs) output_count = 0;
    if (input_count != plan->input_count || output_count != plan->output_count)
        return fail("the model takes %zu inputs and %zu outputs, but was given %zu and %zu",
                    plan->input_count, plan->output_count, input_count, output_count);
    void *data[input_count + output_count];
    int64_t values[value_count(plan)];
    const char *problem = measure_inputs(plan, inputs, values);
    for (size_t i = 0; i < input_count + output_count && !problem; i++) {
        bool is_input = i < input_count;
        trimfleet_tensor port = port_at(plan, values, i);
        const trimfleet_tensor *given = is_input ? &inputs[i] : &outputs[i - input_count];
        if (!is_input) problem = check_output(plan, &port, given);
        if (!problem) problem = check_data(is_input ? "input" : "output", &port, given);
        data[i] = given->data;
    }
    if (!problem) problem = check_overlaps(plan, data, values);
    return problem ? problem : model->execute(model->engine, data, NULL, values);
}

int trimfleet_run(trimfleet_model *model, const trimfleet_tensor *inputs, size_t input_count,
                  const trimfleet_tensor *outputs, size_t output_count) {
    const char *problem = run_model(model, inputs, input_count, outputs, output_count);
    if (problem) keep_error(problem);
    return problem ? -1 : 0;
}
