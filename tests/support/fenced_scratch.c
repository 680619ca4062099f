/* Scratch memory that is full of NaNs and ends where a forbidden page begins. */
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 64 };

struct mapping {
    void *start;
    size_t length;
};

static size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static void *allocate(int type, int id, uint64_t bytes, int code, int bits) {
    size_t page = sysconf(_SC_PAGESIZE), used = rounded(bytes, ALIGNMENT);
    size_t open = rounded(used + ALIGNMENT, page);
    char *start = mmap(NULL, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED || mprotect(start + open, page, PROT_NONE)) return NULL;
    char *memory = memset(start + open - used, 0xff, used);
    *(struct mapping *)(memory - ALIGNMENT) = (struct mapping){start, open + page};
    return memory;
}

static int release(int type, int id, void *memory) {
    struct mapping mapping = *(struct mapping *)((char *)memory - ALIGNMENT);
    return munmap(mapping.start, mapping.length);
}

void *fenced_AllocWorkspace = allocate;
void *fenced_FreeWorkspace = release;
