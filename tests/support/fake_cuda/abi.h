/* What the driver and an emulated module know of each other. */

typedef struct { unsigned x, y, z; } dim3;

/* The running thread's view of the GPU. Each module exports one, which the driver fills in. */
struct device {
    dim3 thread, block, block_size, grid_size;
    unsigned lane;
    unsigned long block_serial; /* Differs for every block that the process runs. */
    void *dynamic_shared;
    unsigned dynamic_shared_bytes;
    void (*sync_block)(void);
    /* Waits for the warp's other lanes, and returns what the lane `from` offered. */
    unsigned long (*exchange)(unsigned long offer, unsigned from);
};

enum { MAX_PARAMETERS = 512 };

/* A module exports one for each kernel, as fake_kernel_<name>. */
struct kernel {
    struct device *device;
    void (*run)(unsigned long *arguments); /* Each argument starts a word of its own. */
    unsigned max_threads, max_dynamic_shared;
    unsigned char parameter_sizes[MAX_PARAMETERS + 1]; /* Ends with a zero. */
};
