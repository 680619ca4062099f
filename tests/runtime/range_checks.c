/* Uses model.h on the decoder of support/ranged_models.py: `range_checks FOLDER`. Prints each
 * refusal's text. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { INPUTS = 4, OUTPUTS = 3, MOST_NEW = 8, MOST_PAST = 32, CALLERS = 4, VOCABULARY = 50 };
static trimfleet_model *model;
static int64_t ids[MOST_NEW + 1];
static float mask[MOST_NEW + MOST_PAST + 1], cache[2 * 16 * (MOST_PAST + 1)];
static float first_logit[MOST_NEW + 1][MOST_PAST + 1];

struct request {
    trimfleet_tensor inputs[INPUTS], outputs[OUTPUTS];
    int64_t ids[2], mask[2], cache[4], shapes[OUTPUTS][4];
};

static void describe(struct request *r, int64_t new, int64_t past) {
    *r = (struct request){.ids = {1, new}, .mask = {1, past + new}, .cache = {1, 2, past, 16}};
    trimfleet_tensor cached = {NULL, TRIMFLEET_FLOAT32, 4, r->cache, 0, NULL};
    if (past) cached.bytes = sizeof cache, cached.data = cache;
    r->inputs[0] = (trimfleet_tensor){"ids", TRIMFLEET_INT64, 2, r->ids, sizeof ids, ids};
    r->inputs[1] = (trimfleet_tensor){"mask", TRIMFLEET_FLOAT32, 2, r->mask, sizeof mask, mask};
    r->inputs[2] = r->inputs[3] = cached;
}

static int size_outputs(struct request *r) {
    for (int i = 0; i < OUTPUTS; i++)
        if (trimfleet_output_for(model, r->inputs, INPUTS, i, r->shapes[i], &r->outputs[i]))
            return -1;
    return 0;
}

static int run(struct request *r) {
    return trimfleet_run(model, r->inputs, INPUTS, r->outputs, OUTPUTS);
}

static float logit_at(int new, int past) {
    struct request r;
    describe(&r, new, past);
    assert(size_outputs(&r) == 0);
    assert(r.outputs[0].bytes == new * VOCABULARY * sizeof(float));
    assert(r.outputs[1].shape[2] == past + new);
    for (int i = 0; i < OUTPUTS; i++) r.outputs[i].data = malloc(r.outputs[i].bytes);
    assert(run(&r) == 0);
    assert(memcmp(r.outputs[1].data, cache, past * 16 * sizeof(float)) == 0);
    float logit = *(float *)r.outputs[0].data;
    for (int i = 0; i < OUTPUTS; i++) free(r.outputs[i].data);
    return logit;
}

static void *run_every_size(void *caller) {
    for (int i = 0; i < MOST_NEW * (MOST_PAST + 1); i++) {
        int at = i + 67 * (int)(intptr_t)caller;
        int new = 1 + at % MOST_NEW, past = at % (MOST_PAST + 1);
        assert(logit_at(new, past) == first_logit[new][past]);
    }
    return NULL;
}

static void refused(int failed) {
    assert(failed);
    puts(trimfleet_last_error());
}

static void misuse(void) {
    struct request r;
    describe(&r, MOST_NEW + 1, 1), refused(size_outputs(&r));
    describe(&r, 1, -1), refused(run(&r));
    describe(&r, 2, 3), r.mask[1] = 4, refused(run(&r));
    describe(&r, 2, 3), r.cache[1] = 1, refused(run(&r));
    describe(&r, 2, 3), assert(size_outputs(&r) == 0);
    r.shapes[0][1] = 3, refused(run(&r));
    r.shapes[0][1] = 2, r.inputs[0].bytes = 8, refused(run(&r));
    refused(trimfleet_output_for(model, r.inputs, 1, 0, r.shapes[0], r.outputs));
    refused(trimfleet_output_for(model, r.inputs, INPUTS, 0, NULL, r.outputs));
    refused(trimfleet_output_for(model, r.inputs, INPUTS, OUTPUTS, r.shapes[0], r.outputs));
    refused(trimfleet_input_range(model, 0, 2, NULL, NULL));
}

int main(int count, char **args) {
    assert(count == 2 && (model = trimfleet_open(args[1], 0, 0)));
    int64_t low, high;
    assert(!trimfleet_input_range(model, 1, 1, &low, &high) && low == 1 && high == 40);
    assert(!trimfleet_input_range(model, 2, 2, &low, &high) && low == 0 && high == MOST_PAST);
    assert(!trimfleet_input_range(model, 2, 3, &low, &high) && low == 16 && high == 16);
    for (size_t i = 0; i < sizeof cache / sizeof *cache; i++) cache[i] = (float)(i % 7) / 7;
    for (int new = 1; new <= MOST_NEW; new++)
        for (int past = 0; past <= MOST_PAST; past++) first_logit[new][past] = logit_at(new, past);
    pthread_t callers[CALLERS];
    for (intptr_t i = 0; i < CALLERS; i++)
        assert(!pthread_create(&callers[i], NULL, run_every_size, (void *)i));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    misuse();
    trimfleet_close(model);
    return 0;
}
