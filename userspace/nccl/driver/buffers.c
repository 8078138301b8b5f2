// Registered buffers, in host or CUDA memory, and the patterns that fill them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/mman.h>

#include "driver.h"

// Every argument of the driver's functions that are used here fits a register, and is passed as one.
#define CUDA(name, a, b, c) call_cuda(name, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c))

static void call_cuda(const char *name, uintptr_t a, uintptr_t b, uintptr_t c) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(library, "%s", dlerror());
    int (*function)(uintptr_t, uintptr_t, uintptr_t) = dlsym(library, name);
    CHECK(function, "%s", dlerror());
    int result = function(a, b, c);
    CHECK(!result, "%s returned %d", name, result);
}

// The first call is on the main thread, before any other exists.
void enter_context(void) {
    static void *context;
    if (!context) {
        CUDA("cuInit", 0, 0, 0);
        CUDA("cuDevicePrimaryCtxRetain", &context, 0, 0);
    }
    CUDA("cuCtxSetCurrent", context, 0, 0);
}

void register_buffer(struct end *end, size_t size) {
    end->registered = end->buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(end->buffer != MAP_FAILED);
    madvise(end->buffer, size, MADV_HUGEPAGE);
    if (options.cuda) {
        enter_context();
        CUDA("cuMemAlloc_v2", &end->registered, size, 0);
        upload(end, 0, size);
    }
    OK(net_register(end->comm, end->registered, size, options.cuda ? NCCL_PTR_CUDA : NCCL_PTR_HOST, &end->memory));
}

// NCCL frees a buffer before it closes the comm. Here the addresses stay reserved, so any later use is a crash.
void free_buffer(struct end *end, size_t size) {
    if (end->memory) OK(net_deregister(end->comm, end->memory));
    if (options.cuda) CUDA("cuMemFree_v2", end->registered, 0, 0);
    CHECK(mmap(end->buffer, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
}

void upload(struct end *end, size_t offset, size_t len) {
    if (!options.cuda || !len) return;
    enter_context();
    CUDA("cuMemcpyHtoD_v2", end->registered + offset, end->buffer + offset, len);
    // From pageable memory, the copy may still be on its way.
    CUDA("cuStreamSynchronize", 0, 0, 0);
}

void download(struct end *end, size_t offset, size_t len) {
    if (!options.cuda || !len) return;
    enter_context();
    CUDA("cuMemcpyDtoH_v2", end->buffer + offset, end->registered + offset, len);
}

// Differs between seeds and between offsets, so a byte of another message or place shows.
static uint64_t word_at(size_t offset, uint64_t seed) {
    uint64_t mixed = (seed * 0x100000001b3 + offset + 1) * 0x9e3779b97f4a7c15;
    return mixed ^ mixed >> 29;
}

void fill(unsigned char *bytes, size_t len, uint64_t seed) {
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = word_at(at, seed);
        len - at >= 8 ? memcpy(bytes + at, &word, 8) : memcpy(bytes + at, &word, len - at);
    }
}

// In words.
size_t count_wrong(const unsigned char *bytes, size_t len, uint64_t seed) {
    size_t wrong = 0;
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = word_at(at, seed);
        wrong += (len - at >= 8 ? memcmp(bytes + at, &word, 8) : memcmp(bytes + at, &word, len - at)) != 0;
    }
    return wrong;
}
