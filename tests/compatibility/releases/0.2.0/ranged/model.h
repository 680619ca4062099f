/* The C API of a model that trimfleet has tuned. Link with the folder's model.so.
 *
 *     trimfleet_model *model = trimfleet_open("tuned", 0, 0);
 *     trimfleet_tensor x = *trimfleet_input(model, 0), y = *trimfleet_output(model, 0);
 *     x.data = pixels;
 *     y.data = scores;
 *     if (trimfleet_run(model, &x, 1, &y, 1)) puts(trimfleet_last_error());
 *     trimfleet_close(model);
 *
 * Any model.so opens any folder, so a program that runs several models links with only one.
 */
#ifndef TRIMFLEET_MODEL_H
#define TRIMFLEET_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A later version adds to this API, and changes nothing that is in it. */
#define TRIMFLEET_API_VERSION 1

/* The element types, numbered as in ONNX. A bool takes one byte. */
enum {
    TRIMFLEET_FLOAT32 = 1,
    TRIMFLEET_UINT8 = 2,
    TRIMFLEET_INT8 = 3,
    TRIMFLEET_UINT16 = 4,
    TRIMFLEET_INT16 = 5,
    TRIMFLEET_INT32 = 6,
    TRIMFLEET_INT64 = 7,
    TRIMFLEET_BOOL = 9,
    TRIMFLEET_FLOAT16 = 10,
    TRIMFLEET_FLOAT64 = 11,
    TRIMFLEET_UINT32 = 12,
    TRIMFLEET_UINT64 = 13
};

/* A flag of trimfleet_open: do not read the weights to verify their checksum. */
enum { TRIMFLEET_TRUST_WEIGHTS = 1 };

typedef struct trimfleet_model trimfleet_model;

/* An input or an output, in row-major order. `data` has room for `bytes`, and is aligned to the
 * size of an element. In a tensor that is given to trimfleet_run, `name` may be NULL. */
typedef struct trimfleet_tensor {
    const char *name;
    int32_t type;
    int32_t rank;
    const int64_t *shape;
    size_t bytes;
    void *data;
} trimfleet_tensor;

/* The TRIMFLEET_API_VERSION that the library was built with. */
int trimfleet_api_version(void);

/* Opens a folder that `trimfleet tune` wrote, or returns NULL. With `threads` 0, a run uses as many
 * as the model was tuned for, within the affinity and the CPU quota. `flags` is usually 0. */
trimfleet_model *trimfleet_open(const char *folder, int threads, unsigned flags);

size_t trimfleet_input_count(const trimfleet_model *model);
size_t trimfleet_output_count(const trimfleet_model *model);

/* A description without data, which lasts until the model is closed. NULL if there is no such. If
 * the model has ranges, the sizes are those of one sample. */
const trimfleet_tensor *trimfleet_input(const trimfleet_model *model, size_t index);
const trimfleet_tensor *trimfleet_output(const trimfleet_model *model, size_t index);

/* The lowest and the highest size of an input's axis, which are equal unless it has a range.
 * Returns 0, or -1 if there is no such axis. */
int trimfleet_input_range(const trimfleet_model *model, size_t index, int axis, int64_t *low,
                          int64_t *high);

/* Describes an output for inputs of these shapes, which need no data. `shape` has room for the
 * output's rank, and `output` then points to it. Returns 0, or -1 on an error. */
int trimfleet_output_for(const trimfleet_model *model, const trimfleet_tensor *inputs,
                         size_t input_count, size_t index, int64_t *shape,
                         trimfleet_tensor *output);

/* The bytes that a tensor of this type and shape holds. 0 if they are invalid. */
size_t trimfleet_bytes(const trimfleet_tensor *tensor);

/* Reads the inputs and fills the outputs, both in the model's order. Returns 0, or -1 on an error.
 * No output may overlap another tensor. Any number of threads may run one model at once. */
int trimfleet_run(trimfleet_model *model, const trimfleet_tensor *inputs, size_t input_count,
                  const trimfleet_tensor *outputs, size_t output_count);

/* No run of this model may be under way. NULL is allowed. */
void trimfleet_close(trimfleet_model *model);

/* Why the calling thread's last failed call failed. */
const char *trimfleet_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
