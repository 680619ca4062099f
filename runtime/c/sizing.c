/* Works out all that a run's sizes decide, from the shapes of its inputs. */

/* A plan of fixed sizes refers only to the first value, which is always zero. */
static const int64_t no_values[1];

static size_t value_count(const struct plan *plan) {
    return plan->sizing ? plan->sizing->value_count : 1;
}

/* How many sizes the first `inputs` inputs have together. */
static size_t axes_before(const struct plan *plan, size_t inputs) {
    size_t count = 0;
    for (size_t i = 0; i < inputs; i++) count += plan->ports[i].rank;
    return count;
}

/* An input or output with the sizes of one run. */
static trimfleet_tensor port_at(const struct plan *plan, const int64_t *values, size_t number) {
    trimfleet_tensor port = plan->ports[number];
    if (plan->sizing) {
        port.shape = values + plan->sizing->ports[number];
        port.bytes = port.shape[port.rank];
    }
    return port;
}

/* False if the result does not fit. */
static bool take_step(struct step step, const int64_t *values, int64_t *result) {
    if (step.operation == NUMBER) return *result = step.first, true;
    int64_t a = values[step.first], b = values[step.second];
    if (step.operation == ADD) return !__builtin_add_overflow(a, b, result);
    if (step.operation == MULTIPLY) return !__builtin_mul_overflow(a, b, result);
    if (step.operation == DIVIDE) *result = b > 0 ? a / b - (a % b < 0) : 0;
    if (step.operation == LEAST) *result = a < b ? a : b;
    if (step.operation == GREATEST) *result = a > b ? a : b;
    return true;
}

static const char *check_range(const struct plan *plan, const int64_t *sizes, size_t place) {
    struct axis axis = plan->sizing->axes[place];
    if (axis.low <= sizes[place] && sizes[place] <= axis.high) return NULL;
    size_t input = 0;
    while (axes_before(plan, input + 1) <= place) input++;
    return fail("%s is %lld (axis %zu of input '%s'), but the model was tuned for %lld..%lld. Tune "
                "it for a wider range.", axis.name, (long long)sizes[place],
                place - axes_before(plan, input), plan->ports[input].name, (long long)axis.low,
                (long long)axis.high);
}

static const char *check_sizes(const struct plan *plan, const int64_t *sizes,
                               const int64_t *values) {
    const struct axis *axes = plan->sizing->axes;
    for (size_t i = 0; i < plan->input_count; i++) {
        trimfleet_tensor port = port_at(plan, values, i);
        for (int axis = 0; axis < port.rank; axis++, sizes++, axes++) {
            long long given = *sizes, wanted = port.shape[axis];
            if (given != wanted && axes->name)
                return fail("input '%s' has size %lld on axis %d, but the other sizes make %s %lld",
                            port.name, given, axis, axes->name, wanted);
            if (given != wanted)
                return fail("input '%s' has size %lld on axis %d, but the model was tuned for %lld",
                            port.name, given, axis, wanted);
        }
    }
    return NULL;
}

const char *trimfleet_measure(const struct plan *plan, const int64_t *sizes, int64_t *values) {
    const struct sizing *sizing = plan->sizing;
    const char *problem;
    int64_t *next = values;
    *next++ = 0;
    if (!sizing) return NULL;
    for (size_t i = 0; i < sizing->symbol_count; i++) {
        if ((problem = check_range(plan, sizes, sizing->symbols[i]))) return problem;
        *next++ = sizes[sizing->symbols[i]];
    }
    for (const struct step *step = sizing->steps; next < values + sizing->value_count; step++)
        if (!take_step(*step, values, next++))
            return fail("these sizes are too large: a tensor's size overflows 64 bits");
    if ((problem = check_sizes(plan, sizes, values))) return problem;
    for (const struct requirement *each = sizing->requirements; each->text; each++)
        if (values[each->value])
            return fail("the model does not take these sizes: it needs %s", each->text);
    return NULL;
}
