/* What the runtime's own files share. */
#ifndef TRIMFLEET_INTERNAL_H
#define TRIMFLEET_INTERNAL_H

#include <stdbool.h>

#include "plan.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Kernels keep a mark for each thread on the stack; see compiler/kernel/stealing.py. */
enum { MOST_THREADS = 256 };

/* DLPack's tensor, and TVM's numbers for a pointer to one and for an object that holds one. */
struct dl_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t offset;
};
enum { TVM_TENSOR_POINTER = 7, TVM_TENSOR_OBJECT = 70, TVM_OBJECT_HEADER_BYTES = 24 };

/* errors.c */
__attribute__((format(printf, 1, 2))) static const char *fail(const char *format, ...);

/* host.c */
struct cores {
    unsigned long bits[4096 / (8 * sizeof(unsigned long))];
};
static struct cores own_cores(void);
static void set_own_cores(const struct cores *cores);
static int count_of(const struct cores *cores);
static int quota_cores(void);
static bool cpu_has(const char *flag);
static int64_t now_ns(void);

/* folder.c */
struct folder {
    void *library;
    void *weights_file;
    size_t weights_file_bytes;
};
enum { WEIGHTS_OFFSET = 4096 };
static const char *open_folder(struct folder *folder, const char *path, bool verify_weights);
static void close_folder(struct folder *folder);

#endif
