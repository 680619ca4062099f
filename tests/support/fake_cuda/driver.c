/* Stands in for libcuda.so.1 and libcudart.so.13: one GPU, whose work is done within each call.
   A copy into pinned memory lands only when the host waits, as it might on a real GPU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "threads.h"

/* Both APIs give these errors the same numbers. */
#define ERRORS(X) \
    X(SUCCESS, 0, "cudaSuccess", "no error") \
    X(INVALID_VALUE, 1, "cudaErrorInvalidValue", "invalid argument") \
    X(OUT_OF_MEMORY, 2, "cudaErrorMemoryAllocation", "out of memory") \
    X(NOT_INITIALIZED, 3, "cudaErrorInitializationError", "initialization error") \
    X(INSUFFICIENT_DRIVER, 35, "cudaErrorInsufficientDriver", \
      "CUDA driver version is insufficient for CUDA runtime version") \
    X(NO_DEVICE, 100, "cudaErrorNoDevice", "no CUDA-capable device is detected") \
    X(INVALID_DEVICE, 101, "cudaErrorInvalidDevice", "invalid device ordinal") \
    X(INVALID_IMAGE, 200, "cudaErrorInvalidKernelImage", "device kernel image is invalid") \
    X(INVALID_HANDLE, 400, "cudaErrorInvalidResourceHandle", "invalid resource handle") \
    X(ILLEGAL_STATE, 401, "cudaErrorIllegalState", "not permitted in the present state") \
    X(NOT_FOUND, 500, "cudaErrorSymbolNotFound", "named symbol not found") \
    X(NOT_READY, 600, "cudaErrorNotReady", "device not ready") \
    X(ILLEGAL_ADDRESS, 700, "cudaErrorIllegalAddress", "an illegal memory access was encountered") \
    X(NOT_SUPPORTED, 801, "cudaErrorNotSupported", "operation not supported") \
    X(SYSTEM_NOT_READY, 802, "cudaErrorSystemNotReady", "system not yet initialized") \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "cudaErrorStreamCaptureUnsupported", \
      "operation not permitted when stream is capturing") \
    X(STREAM_CAPTURE_INVALIDATED, 901, "cudaErrorStreamCaptureInvalidated", \
      "operation failed due to a previous error during capture") \
    X(STREAM_CAPTURE_IMPLICIT, 906, "cudaErrorStreamCaptureImplicit", \
      "the legacy stream would depend on a capturing blocking stream") \
    X(UNKNOWN, 999, "cudaErrorUnknown", "unknown error")
#define AS_ENUM(name, code, runtime_name, text) name = code,
#define AS_ROW(name, code, runtime_name, text) {code, "CUDA_ERROR_" #name, runtime_name, text},
enum { ERRORS(AS_ENUM) };
static const struct error {
    int code;
    const char *driver_name, *runtime_name, *text;
} errors[] = {ERRORS(AS_ROW)};

static __thread int last_error;
#define TRY(call) do { int error = (call); if (error) return last_error = error; } while (0)
#define REQUIRE(condition, code) TRY((condition) ? SUCCESS : (code))

static const size_t TOTAL_MEMORY = 16ul << 30;
static const char NAME[] = "Emulated GPU", UUID[16] = "trimfleet-fake-0";

struct stream { int blocking; };

/* A launch or a copy. A graph is a node that does neither, and heads a list of them. */
struct node {
    struct node *next;
    struct launch launch;
    void *to;
    const void *from;
    size_t size;
};

static struct {
    struct stream *stream;
    struct node *graph, *last;
    int invalidated, relaxed;
} capture;
static pid_t owner; /* The process that initialised CUDA. */
static _Atomic int fault;
static _Atomic size_t allocated;
static _Atomic long launches, graph_launches, copies, pageable_copies, allocation_calls, waits;

long fake_cuda_count(const char *what) {
    if (!strcmp(what, "launches")) return launches;
    if (!strcmp(what, "graph_launches")) return graph_launches;
    if (!strcmp(what, "pageable_copies")) return pageable_copies;
    if (!strcmp(what, "allocations")) return allocation_calls;
    if (!strcmp(what, "waits")) return waits;
    return strcmp(what, "copies") ? -1 : copies;
}

/* What calls require */

/* The error that the file `broken` names, if there is such a file. */
static int broken(void) {
    Dl_info library;
    char folder[PATH_MAX], path[PATH_MAX + 8];
    dladdr(&owner, &library);
    snprintf(folder, sizeof folder, "%s", library.dli_fname);
    snprintf(path, sizeof path, "%s/broken", dirname(folder));
    if (access(path, F_OK)) return SUCCESS;
    FILE *file = fopen(path, "r");
    int code, named = file && fscanf(file, "%d", &code) == 1;
    if (file) fclose(file);
    return named ? code : UNKNOWN;
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(!owner || owner == getpid(), NOT_INITIALIZED);
    REQUIRE(owner || !visible || *visible, NO_DEVICE);
    TRY(broken());
    owner = getpid();
    return SUCCESS;
}

static int driver_ready(int device) {
    return owner != getpid() ? NOT_INITIALIZED : device ? INVALID_DEVICE : SUCCESS;
}

/* The runtime API initialises itself. */
static int runtime_ready(int device) {
    if (!owner) TRY(cuInit(0));
    return driver_ready(device);
}

static int usable(void) {
    TRY(runtime_ready(0));
    return fault;
}

static int outside_capture(void) {
    TRY(usable());
    if (!capture.stream) return SUCCESS;
    capture.invalidated = 1;
    return last_error = STREAM_CAPTURE_UNSUPPORTED;
}

/* For calls that only a capture in the relaxed mode allows. */
static int unsafe_in_capture(void) { return capture.relaxed ? usable() : outside_capture(); }

/* Copies into pinned memory that the host has not waited for, the oldest first. */
static struct download { struct download *next; void *to; size_t size; char data[]; } *downloads;
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

static void land_downloads(void) {
    pthread_mutex_lock(&memory_lock);
    for (struct download *first; (first = downloads); free(first)) {
        memcpy(first->to, first->data, first->size);
        downloads = first->next;
    }
    pthread_mutex_unlock(&memory_lock);
}

static int synchronize(void) {
    TRY(broken());
    land_downloads();
    waits++;
    return SUCCESS;
}

/* Errors */

static const struct error *find_error(int code) {
    const struct error *error = errors;
    while (error->code != code && error->code != UNKNOWN) error++;
    return error;
}

const char *cudaGetErrorName(int code) { return find_error(code)->runtime_name; }
const char *cudaGetErrorString(int code) { return find_error(code)->text; }
int cuGetErrorName(int code, const char **name) { return *name = find_error(code)->driver_name, 0; }
int cuGetErrorString(int code, const char **text) { return *text = find_error(code)->text, 0; }
int cudaPeekAtLastError(void) { return fault ? fault : last_error; }

int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = SUCCESS;
    return error;
}

/* The device */

int cuDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cuDeviceGetCount(int *count) { return *count = !driver_ready(0), driver_ready(0); }
int cuDeviceGet(int *device, int ordinal) { return *device = 0, driver_ready(ordinal); }

int cuDeviceTotalMem_v2(size_t *size, int device) {
    *size = TOTAL_MEMORY;
    return driver_ready(device);
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memcpy(uuid, UUID, sizeof UUID);
    return driver_ready(device);
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%s", NAME);
    return driver_ready(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    static const int values[256] = {
        [1] = MAX_THREADS,
        [2] = 1024, [3] = 1024, [4] = 64,        /* Extents of a block. */
        [5] = INT_MAX, [6] = 65535, [7] = 65535, /* Extents of a grid. */
        [8] = 49152, [97] = MAX_SHARED,          /* Shared memory of a block, and on request. */
        [10] = WARP,
        [12] = 65536, [82] = 65536,              /* Registers of a block and of an SM. */
        [13] = 1980000, [36] = 2619000,          /* Core and memory clocks, in kHz. */
        [16] = 4,                                /* SMs. */
        [37] = 5120,                             /* Width of the memory bus. */
        [38] = 50 << 20,                         /* L2 cache. */
        [39] = 2048, [81] = 233472, [106] = 32,  /* Threads, shared memory and blocks of an SM. */
        [75] = 9, [76] = 0,                      /* Compute capability. */
    };
    TRY(driver_ready(device));
    REQUIRE(attribute > 0 && attribute < 256, INVALID_VALUE);
    *value = values[attribute];
    return SUCCESS;
}

int cudaGetDeviceCount(int *count) { return *count = !runtime_ready(0), runtime_ready(0); }
int cudaGetDevice(int *device) { return *device = 0, runtime_ready(0); }
int cudaSetDevice(int device) { return runtime_ready(device); }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    TRY(runtime_ready(device));
    return cuDeviceGetAttribute(value, attribute, device);
}

struct properties { char name[256], uuid[16], luid[16]; size_t total_memory; char rest[712]; };

int cudaGetDeviceProperties(struct properties *properties, int device) {
    *properties = (struct properties){.total_memory = TOTAL_MEMORY};
    strcpy(properties->name, NAME);
    memcpy(properties->uuid, UUID, sizeof UUID);
    return runtime_ready(device);
}

/* Memory. It is mapped apart from the heap, so that a kernel's overrun spares the host. */

enum { HEADER = 4096 }; /* A page that stays readable. */

static struct allocation { size_t size; struct allocation *next; } *allocations, *pinned;

/* Whether one of the list's allocations holds all of these bytes. */
static int holds(struct allocation **list, const void *pointer, size_t size) {
    pthread_mutex_lock(&memory_lock);
    struct allocation *each = *list;
    for (; each; each = each->next) {
        const char *start = (char *)each + HEADER;
        if ((char *)pointer >= start && (char *)pointer + size <= start + each->size) break;
    }
    pthread_mutex_unlock(&memory_lock);
    return each != NULL;
}

/* As on a real GPU, host code that touches the device's memory crashes. */
static void protect_memory(int protection) {
    for (struct allocation *each = allocations; each; each = each->next)
        mprotect((char *)each + HEADER, each->size, protection);
}

int cudaMalloc(void **pointer, size_t size) {
    TRY(unsafe_in_capture());
    TRY(broken());
    allocation_calls++;
    char *base = size <= TOTAL_MEMORY - allocated ? map_guarded(HEADER + size) : NULL;
    REQUIRE(base, OUT_OF_MEMORY);
    pthread_mutex_lock(&memory_lock);
    *(struct allocation *)base = (struct allocation){size, allocations};
    allocations = (struct allocation *)base;
    allocated += size;
    mprotect(*pointer = base + HEADER, size, PROT_NONE);
    pthread_mutex_unlock(&memory_lock);
    return SUCCESS;
}

int cudaFree(void *pointer) {
    TRY(unsafe_in_capture());
    if (!pointer) return SUCCESS;
    char *base = (char *)pointer - HEADER;
    pthread_mutex_lock(&memory_lock);
    struct allocation **link = &allocations;
    while (*link != (struct allocation *)base) link = &(*link)->next;
    allocated -= (*link)->size;
    *link = (*link)->next;
    pthread_mutex_unlock(&memory_lock);
    munmap(base - GUARD, HEADER + *(size_t *)base + 2 * GUARD);
    return SUCCESS;
}

int cudaMallocHost(void **pointer, size_t size) {
    TRY(unsafe_in_capture());
    allocation_calls++;
    struct allocation *made = malloc(HEADER + size);
    pthread_mutex_lock(&memory_lock);
    *made = (struct allocation){size, pinned};
    pinned = made;
    pthread_mutex_unlock(&memory_lock);
    *pointer = (char *)made + HEADER;
    return SUCCESS;
}

int cudaFreeHost(void *pointer) {
    TRY(unsafe_in_capture());
    REQUIRE(holds(&pinned, pointer, 0), INVALID_VALUE);
    land_downloads();
    struct allocation *freed = (struct allocation *)((char *)pointer - HEADER), **link = &pinned;
    pthread_mutex_lock(&memory_lock);
    while (*link != freed) link = &(*link)->next;
    *link = freed->next;
    pthread_mutex_unlock(&memory_lock);
    free(freed);
    return SUCCESS;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = TOTAL_MEMORY - allocated;
    *total = TOTAL_MEMORY;
    return usable();
}

/* Streams and events */

int cudaStreamCreateWithFlags(struct stream **stream, unsigned non_blocking) {
    TRY(usable());
    *stream = malloc(sizeof **stream);
    (*stream)->blocking = !non_blocking;
    return SUCCESS;
}

int cudaStreamCreate(struct stream **stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamDestroy(struct stream *stream) { return free(stream), usable(); }
int cudaStreamWaitEvent(struct stream *stream, void *event, unsigned flags) { return usable(); }

int cudaStreamSynchronize(struct stream *stream) {
    struct stream *captured = capture.stream;
    int is_captured = captured && (stream ? stream == captured : captured->blocking);
    TRY(is_captured ? outside_capture() : unsafe_in_capture());
    return synchronize();
}

int cudaDeviceSynchronize(void) {
    TRY(outside_capture());
    return synchronize();
}

/* An event has happened once the host has waited after recording it. */
struct event { double milliseconds; long waits; };

int cudaEventCreate(struct event **event) { return *event = calloc(1, sizeof **event), usable(); }
int cudaEventDestroy(struct event *event) { return free(event), usable(); }

int cudaEventSynchronize(struct event *event) {
    TRY(unsafe_in_capture());
    return synchronize();
}

int cudaEventRecord(struct event *event, struct stream *stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = (struct event){now.tv_sec * 1e3 + now.tv_nsec / 1e6, waits};
    return usable();
}

int cudaEventElapsedTime(float *milliseconds, struct event *start, struct event *end) {
    REQUIRE(start->milliseconds && end->milliseconds, INVALID_HANDLE);
    REQUIRE(start->waits < waits && end->waits < waits, NOT_READY);
    *milliseconds = end->milliseconds - start->milliseconds;
    return usable();
}

/* Work */

static void *download_to(void *to, size_t size) {
    struct download **link = &downloads;
    while (*link) link = &(*link)->next;
    *link = malloc(sizeof **link + size);
    **link = (struct download){NULL, to, size};
    return (*link)->data;
}

static void execute(struct node *node) {
    int lands_later = node->size && holds(&pinned, node->to, node->size);
    pthread_mutex_lock(&memory_lock);
    protect_memory(PROT_READ | PROT_WRITE);
    if (!fault && node->size)
        memmove(lands_later ? download_to(node->to, node->size) : node->to, node->from, node->size);
    if (!fault && node->launch.kernel && !run_grid(&node->launch)) fault = ILLEGAL_ADDRESS;
    protect_memory(PROT_NONE);
    pthread_mutex_unlock(&memory_lock);
}

static struct node *copy_nodes(const struct node *node) {
    if (!node) return NULL;
    struct node *copy = memcpy(malloc(sizeof *node), node, sizeof *node);
    copy->next = copy_nodes(node->next);
    return copy;
}

static void free_nodes(struct node *node) {
    if (node) free_nodes(node->next);
    free(node);
}

/* Executes a list of nodes, or records it. As on a GPU, only later calls report its fault. */
static int submit(struct node *nodes, struct stream *stream, _Atomic long *count) {
    TRY(usable());
    if (capture.stream && capture.stream->blocking && !stream) {
        capture.invalidated = 1;
        return last_error = STREAM_CAPTURE_IMPLICIT;
    }
    if (capture.stream && capture.stream == stream) {
        REQUIRE(!capture.invalidated, STREAM_CAPTURE_INVALIDATED);
        capture.last->next = copy_nodes(nodes);
        while (capture.last->next) capture.last = capture.last->next;
        return SUCCESS;
    }
    ++*count;
    for (; nodes; nodes = nodes->next) execute(nodes);
    return SUCCESS;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, struct stream *stream) {
    enum { TO_DEVICE = 1, TO_HOST = 2, WITHIN_DEVICE = 3 };
    if (!size) return usable();
    REQUIRE(holds(&allocations, to, size) == (kind != TO_HOST), INVALID_VALUE);
    REQUIRE(holds(&allocations, from, size) == (kind != TO_DEVICE), INVALID_VALUE);
    pageable_copies += kind != WITHIN_DEVICE && !holds(&pinned, kind == TO_HOST ? to : from, size);
    return submit(&(struct node){.to = to, .from = from, .size = size}, stream, &copies);
}

struct launch_config { dim3 grid, block; unsigned shared_bytes; struct stream *stream; };

static int within(dim3 size, unsigned x, unsigned y, unsigned z) {
    return size.x && size.y && size.z && size.x <= x && size.y <= y && size.z <= z;
}

int cuLaunchKernelEx(const struct launch_config *config, struct kernel *kernel, void **arguments,
                     void **extra) {
    REQUIRE(within(config->grid, INT_MAX, 65535, 65535), INVALID_VALUE);
    REQUIRE(within(config->block, 1024, 1024, 64), INVALID_VALUE);
    REQUIRE(volume(config->block) <= MAX_THREADS, INVALID_VALUE);
    REQUIRE(volume(config->block) <= kernel->max_threads, INVALID_VALUE);
    REQUIRE(config->shared_bytes <= kernel->max_dynamic_shared, INVALID_VALUE);
    struct node node = {.launch = {kernel, config->grid, config->block, config->shared_bytes}};
    for (int i = 0; kernel->parameter_sizes[i]; i++)
        memcpy(&node.launch.arguments[i], arguments[i], kernel->parameter_sizes[i]);
    return submit(&node, config->stream, &launches);
}

int cudaMemcpyPeerAsync() { return NOT_SUPPORTED; }
int cuTensorMapEncodeTiled() { return NOT_SUPPORTED; }

/* Graphs. One stream captures at a time. Any mode but the relaxed one counts as global. */

int cudaStreamBeginCapture(struct stream *stream, int mode) {
    TRY(usable());
    REQUIRE(stream, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!capture.stream, ILLEGAL_STATE);
    capture.graph = capture.last = calloc(1, sizeof *capture.graph);
    capture.invalidated = 0;
    capture.relaxed = mode == 2;
    capture.stream = stream;
    return SUCCESS;
}

int cudaStreamEndCapture(struct stream *stream, struct node **graph) {
    REQUIRE(stream && stream == capture.stream, ILLEGAL_STATE);
    *graph = capture.invalidated ? NULL : copy_nodes(capture.graph);
    free_nodes(capture.graph);
    capture.stream = NULL;
    REQUIRE(*graph, STREAM_CAPTURE_INVALIDATED);
    return usable();
}

int cudaGraphInstantiate(struct node **executable, struct node *graph, unsigned long long flags) {
    TRY(usable());
    REQUIRE(graph, INVALID_VALUE);
    *executable = copy_nodes(graph);
    return SUCCESS;
}

int cudaGraphLaunch(struct node *graph, struct stream *stream) {
    REQUIRE(graph, INVALID_VALUE);
    if (stream && stream == capture.stream) return outside_capture();
    return submit(graph, stream, &graph_launches);
}

int cudaGraphDestroy(struct node *graph) { return free_nodes(graph), usable(); }
int cudaGraphExecDestroy(struct node *graph) { return cudaGraphDestroy(graph); }

/* Modules */

struct __attribute__((packed)) image { char magic[8]; size_t size; char library[]; };

/* The file stays open, since dlopen would mistake another with its number for this one. */
struct module { void *library; int file; };

int cuModuleLoadData(struct module **module, const struct image *image) {
    TRY(driver_ready(0));
    TRY(fault);
    REQUIRE(!strncmp(image->magic, "FAKECUDA", 8), INVALID_IMAGE);
    int file = memfd_create("kernels", MFD_CLOEXEC);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int written = write(file, image->library, image->size) == (ssize_t)image->size;
    void *library = written ? dlopen(path, RTLD_NOW) : NULL;
    if (!library) close(file);
    REQUIRE(library, INVALID_IMAGE);
    *module = malloc(sizeof **module);
    **module = (struct module){library, file};
    return SUCCESS;
}

int cuModuleUnload(struct module *module) {
    TRY(usable());
    dlclose(module->library);
    close(module->file);
    free(module);
    return SUCCESS;
}

int cuModuleGetFunction(struct kernel **kernel, struct module *module, const char *name) {
    TRY(usable());
    char symbol[sizeof "fake_kernel_" + strlen(name)];
    sprintf(symbol, "fake_kernel_%s", name);
    REQUIRE(*kernel = dlsym(module->library, symbol), NOT_FOUND);
    return SUCCESS;
}

int cuFuncSetAttribute(struct kernel *kernel, int attribute, int value) {
    enum { MAX_DYNAMIC_SHARED_SIZE = 8 };
    REQUIRE(attribute == MAX_DYNAMIC_SHARED_SIZE, NOT_SUPPORTED);
    REQUIRE(value >= 0 && value <= MAX_SHARED, INVALID_VALUE);
    kernel->max_dynamic_shared = value;
    return SUCCESS;
}
