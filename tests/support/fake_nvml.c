/* Stands in for libnvidia-ml.so.1. GPU n is described by the file $FAKE_NVML/n:
 *     UUID MIG MILLIJOULES MILLIWATTS STRANGERS THROTTLE_REASONS SM
 * A negative number means that the query is not supported, but -2 millijoules make a counter that
 * moves with the clock. -3 make one that does so in late steps, and at other powers during the
 * lines of n.windows: BEGAN ENDED WATTS.
 * In MIG mode the GPU has MIG slices. Its processes are the strangers, and
 * the caller's descendants that are named as an agent's children on it; all have numbers of another namespace.
 * What is set on it is kept in n.core, n.memory and n.power, unless the file `unprivileged` exists. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, GPU_IS_LOST = 15 };
enum { RUNNING = -2, STEPPING = -3, SLICE = 100 };

struct gpu {
    char uuid[64];
    long long mig, millijoules, milliwatts, strangers, reasons, sm;
};

struct process {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
};

/* The total at the last step that is shown by now. Steps are 100 ms apart, and up to 30 ms late. */
static long long stepped_millijoules(long index, double now, double milliwatts) {
    unsigned long long step = now / 0.1, hash = (step + 1000003 * index) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9;
    if (now < 0.1 * step + 0.03 * (hash >> 54) / 1024) step--;
    double at = 0.1 * step, total = milliwatts * at, began, ended, watts;
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld.windows", getenv("FAKE_NVML"), index);
    FILE *file = fopen(path, "r");
    if (!file) return total;
    while (fscanf(file, "%lf %lf %lf", &began, &ended, &watts) == 3 && began < at)
        total += (1e3 * watts - milliwatts) * ((ended < at ? ended : at) - began);
    fclose(file);
    return total;
}

/* A handle is the GPU's index plus one, since a null handle is no handle, plus SLICE for each
 * slice up to its own. */
static int look_up(void *handle, struct gpu *gpu) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld", getenv("FAKE_NVML"), (long)handle % SLICE - 1);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int fields = fscanf(file, "%63s %lld %lld %lld %lld %lld %lld", gpu->uuid, &gpu->mig,
                        &gpu->millijoules, &gpu->milliwatts, &gpu->strangers, &gpu->reasons, &gpu->sm);
    fclose(file);
    if ((long)handle > SLICE) sprintf(gpu->uuid, "MIG-%ld", (long)handle);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double seconds = now.tv_sec + now.tv_nsec / 1e9;
    if (gpu->millijoules == RUNNING) gpu->millijoules = gpu->milliwatts * seconds;
    if (gpu->millijoules == STEPPING)
        gpu->millijoules = stepped_millijoules((long)handle % SLICE - 1, seconds, gpu->milliwatts);
    return fields == 7;
}

#define FIND        \
    struct gpu gpu; \
    if (!look_up(handle, &gpu)) return GPU_IS_LOST

#define QUERY(field, target)                 \
    FIND;                                    \
    if (gpu.field < 0) return NOT_SUPPORTED; \
    target = gpu.field;                      \
    return SUCCESS

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) { return strcpy(version, "580.0"), SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    struct gpu gpu;
    for (*count = 0; look_up((void *)(*count + 1L), &gpu);) ++*count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return *handle = (void *)(index + 1L), SUCCESS; }

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    FIND;
    return strncpy(uuid, gpu.uuid, size), SUCCESS;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    return strcpy(name, (long)handle > SLICE ? "Stand-in MIG 1g.10gb" : "Stand-in"), SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    FIND;
    return *major = gpu.sm / 10, *minor = gpu.sm % 10, SUCCESS;
}

int nvmlDeviceGetNumGpuCores(void *handle, unsigned *cores) { return *cores = 512, SUCCESS; }

int nvmlDeviceGetMigMode(void *handle, unsigned *now, unsigned *pending) {
    QUERY(mig, *now = *pending);
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) { return *count = 7, SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **slice) {
    FIND;
    *slice = (char *)handle + SLICE * (index + 1);
    return index < gpu.mig ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetTotalEnergyConsumption(void *handle, unsigned long long *out) { QUERY(millijoules, *out); }

int nvmlDeviceGetPowerUsage(void *handle, unsigned *out) { QUERY(milliwatts, *out); }

int nvmlDeviceGetCurrentClocksEventReasons(void *handle, unsigned long long *out) { QUERY(reasons, *out); }

/* Tests that run side by side give their GPUs the same UUID, and must not see each other's children. */
static int descends_from_us(int pid) {
    while (pid > 1 && pid != getpid()) {
        char path[32], line[512], *after_name = NULL;
        snprintf(path, sizeof path, "/proc/%d/stat", pid);
        FILE *file = fopen(path, "r");
        if (!file) return 0;
        if (fgets(line, sizeof line, file)) after_name = strrchr(line, ')');
        fclose(file);
        if (!after_name || sscanf(after_name, ") %*c %d", &pid) != 1) return 0;
    }
    return pid == getpid();
}

static unsigned children_on(const char *uuid) {
    char wanted[32], name[32];
    unsigned count = 0;
    glob_t found;
    snprintf(wanted, sizeof wanted, "trimfleet%s\n", uuid + (strlen(uuid) > 6 ? strlen(uuid) - 6 : 0));
    glob("/proc/[0-9]*/comm", GLOB_NOSORT, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "r");
        if (!file) continue;
        if (fgets(name, sizeof name, file) && !strcmp(name, wanted))
            count += descends_from_us(atoi(found.gl_pathv[i] + strlen("/proc/")));
        fclose(file);
    }
    globfree(&found);
    return count;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *out) {
    FIND;
    unsigned room = *count;
    *count = gpu.strangers + children_on(gpu.uuid);
    if (*count > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) out[i] = (struct process){4000000 + i};
    return SUCCESS;
}

enum { USUAL_MILLIWATTS = 300000 };

int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    struct gpu gpu;
    for (*handle = (void *)1; look_up(*handle, &gpu); *handle = (char *)*handle + 1)
        if (!strcmp(uuid, gpu.uuid)) return SUCCESS;
    return NOT_FOUND;
}

static int list(unsigned *count, unsigned *out, unsigned highest, unsigned step, unsigned length) {
    unsigned room = *count;
    if ((*count = length) > room) return TOO_SMALL;
    for (unsigned i = 0; i < length; i++) out[i] = highest - i * step;
    return SUCCESS;
}

int nvmlDeviceGetSupportedMemoryClocks(void *handle, unsigned *count, unsigned *out) { return list(count, out, 1600, 400, 3); }

int nvmlDeviceGetSupportedGraphicsClocks(void *handle, unsigned memory, unsigned *count, unsigned *out) {
    return list(count, out, 1980, 15, 110);
}

int nvmlDeviceGetPowerManagementLimitConstraints(void *handle, unsigned *low, unsigned *high) {
    return *low = 100000, *high = 400000, SUCCESS;
}

static char *setting(void *handle, const char *name, char path[4096]) {
    snprintf(path, 4096, "%s/%ld.%s", getenv("FAKE_NVML"), (long)handle - 1, name);
    return path;
}

/* The file is replaced in one step, since several processes may set and read it at once. */
static int set(void *handle, const char *name, unsigned value) {
    char path[4096], draft[4096];
    FIND;
    snprintf(path, sizeof path, "%s/unprivileged", getenv("FAKE_NVML"));
    if (!access(path, F_OK)) return NO_PERMISSION;
    if (gpu.sm < 80 && !strcmp(name, "memory")) return NOT_SUPPORTED;
    snprintf(draft, sizeof draft, "%s/draft-%d", getenv("FAKE_NVML"), getpid());
    FILE *file = fopen(draft, "w");
    fprintf(file, "%u", value);
    fclose(file);
    return rename(draft, setting(handle, name, path));
}

int nvmlDeviceGetPowerManagementLimit(void *handle, unsigned *out) {
    char path[4096];
    FILE *file = fopen(setting(handle, "power", path), "r");
    if (!file || fscanf(file, "%u", out) != 1) *out = USUAL_MILLIWATTS;
    return file ? fclose(file) : SUCCESS;
}

int nvmlDeviceSetPowerManagementLimit(void *handle, unsigned value) { return set(handle, "power", value); }

int nvmlDeviceSetGpuLockedClocks(void *handle, unsigned low, unsigned high) { return set(handle, "core", high); }

int nvmlDeviceResetGpuLockedClocks(void *handle) { return set(handle, "core", 0); }

int nvmlDeviceSetMemoryLockedClocks(void *handle, unsigned low, unsigned high) { return set(handle, "memory", high); }

int nvmlDeviceResetMemoryLockedClocks(void *handle) { return set(handle, "memory", 0); }
