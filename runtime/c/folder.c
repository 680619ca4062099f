/* Loads a tuned model's library and maps its weights, once both are known to be whole. */
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>

#ifdef __x86_64__
enum { OWN_MACHINE = EM_X86_64 };
#else
enum { OWN_MACHINE = EM_AARCH64 };
#endif

/* The last bytes of model.so, which compiler/plan/packaging.py appends. The library's checksum
 * covers all that comes before it. */
struct trailer {
    char magic[16];
    uint64_t weights_file_bytes;
    uint32_t weights_crc, library_crc;
};
static const char trailer_magic[16] = "trimfleet.sums1";
#define COPY_AGAIN "Copy or tune the model again."

/* zlib's CRC-32, sixteen bytes at a time. */
static uint32_t crc32_of(const uint8_t *data, size_t bytes) {
    uint32_t table[16][256], crc;
    for (uint32_t byte = 0; byte < 256; byte++) {
        crc = byte;
        for (int bit = 0; bit < 16 * 8; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
            table[bit / 8][byte] = crc;
        }
    }
    for (crc = ~0u; bytes >= 16; data += 16, bytes -= 16) {
        uint32_t next = 0;
#pragma GCC unroll 16
        for (int i = 15; i >= 0; i--)
            next ^= table[15 - i][(uint8_t)(data[i] ^ (i < 4 ? crc >> 8 * i : 0))];
        crc = next;
    }
    while (bytes--) crc = crc >> 8 ^ table[0][(uint8_t)(crc ^ *data++)];
    return ~crc;
}

static const char *map_file(int folder, const char *path, const char *name, void **data,
                            size_t *bytes) {
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return fail("cannot read %s/%s: %s. Give the folder that `trimfleet tune --out` wrote, or "
                    "one of its subfolders if it has one for each device class.",
                    path, name, strerror(errno));
    off_t end = lseek(file, 0, SEEK_END);
    void *mapped = end > 0 ? mmap(NULL, end, PROT_READ, MAP_SHARED, file, 0) : MAP_FAILED;
    const char *cause = end ? strerror(errno) : "it is empty";
    close(file);
    if (mapped == MAP_FAILED) return fail("cannot map %s/%s: %s. " COPY_AGAIN, path, name, cause);
    *data = mapped;
    *bytes = end;
    return NULL;
}

static const char *check_library(const char *path, const uint8_t *image, size_t bytes,
                                 struct trailer *trailer) {
    if (bytes >= sizeof(Elf64_Ehdr) + sizeof *trailer)
        memcpy(trailer, image + bytes - sizeof *trailer, sizeof *trailer);
    if (memcmp(trailer->magic, trailer_magic, sizeof trailer_magic))
        return fail("%s/model.so is damaged, or is of format 1 (for a GPU, or from trimfleet 0.1), "
                    "which only Python can run. " COPY_AGAIN, path);
    if (crc32_of(image, bytes - sizeof trailer->library_crc) != trailer->library_crc)
        return fail("%s/model.so is damaged. " COPY_AGAIN, path);
    if (((const Elf64_Ehdr *)image)->e_machine != OWN_MACHINE)
        return fail("%s is for another kind of processor. Tune the model on this kind of machine.",
                    path);
    return NULL;
}

/* Loads a copy in memory, which nothing can overwrite. The dynamic loader knows libraries by name,
 * and descriptors' numbers come round again. So the name spells the checksums, in "./" and "//". */
static const char *load_library(const char *path, const uint8_t *image, size_t bytes,
                                const struct trailer *trailer, void **library) {
    int file = syscall(SYS_memfd_create, "model.so", MFD_CLOEXEC);
    for (ssize_t written = 0; file >= 0 && bytes && written >= 0;)
        if ((written = write(file, image, bytes)) > 0) image += written, bytes -= written;
    if (bytes) {
        fail("cannot copy %s/model.so into memory: %s", path, strerror(errno));
    } else {
        char name[192] = "/proc/"; /* By number, since a debugger has another "self". */
        if (readlink("/proc/self", name + strlen(name), 16) > 0) strcat(name, "/fd/");
        uint64_t sums = (uint64_t)trailer->weights_crc << 32 | trailer->library_crc;
        for (int bit = 0; bit < 64; bit++) strcat(name, sums >> bit & 1 ? "./" : "//");
        snprintf(name + strlen(name), 16, "%d", file);
        if (!(*library = dlopen(name, RTLD_NOW | RTLD_LOCAL)))
            fail("cannot load %s/model.so: %s", path, dlerror());
    }
    if (file >= 0) close(file);
    return *library ? NULL : trimfleet_last_error();
}

static const char *check_weights(const struct folder *folder, const char *path,
                                 const struct trailer *trailer, bool verify) {
    size_t bytes = folder->weights_file_bytes;
    if (bytes != trailer->weights_file_bytes ||
        (verify && crc32_of(folder->weights_file, bytes) != trailer->weights_crc))
        return fail("%s/weights.npz is damaged, or is another model's. " COPY_AGAIN, path);
    return NULL;
}

/* Whether or not this fails, `close_folder` frees what it took. */
static const char *open_folder(struct folder *folder, const char *path, bool verify_weights) {
    int directory = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return fail("cannot open %s: %s. Give the folder that `trimfleet tune --out` wrote.", path,
                    strerror(errno));
    void *image = NULL;
    size_t bytes = 0;
    struct trailer trailer = {0};
    const char *problem = map_file(directory, path, "model.so", &image, &bytes);
    if (!problem)
        problem = map_file(directory, path, "weights.npz", &folder->weights_file,
                           &folder->weights_file_bytes);
    if (!problem) problem = check_library(path, image, bytes, &trailer);
    if (!problem) problem = check_weights(folder, path, &trailer, verify_weights);
    if (!problem) problem = load_library(path, image, bytes, &trailer, &folder->library);
    if (image) munmap(image, bytes);
    close(directory);
    return problem;
}

static void close_folder(struct folder *folder) {
    if (folder->weights_file) munmap(folder->weights_file, folder->weights_file_bytes);
    if (folder->library) dlclose(folder->library);
}
