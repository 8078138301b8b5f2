// One of two ranks of real NCCL. It checks every element, and prints a line of JSON for each operation and size.
//
//   nccl-rank probe GPU                      describes the GPU, or says why there is none and exits with 2
//   nccl-rank LIBNCCL GPU RANK MEETING_FILE SECONDS
//
// Both libraries are loaded at run time, so it builds with no CUDA toolkit. With -DCHECK_DECLARATIONS and NVIDIA's
// headers on the include path, the compiler compares each declaration below with theirs.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    WORLD = 2,
    UINT32 = 3,
    SUM = 0,
    NON_BLOCKING = 1,
    LARGEST = 1 << 30,
    GROWTH = 8,
    ITERATIONS = 20
};

#ifdef CHECK_DECLARATIONS
#include <cuda.h>
#include <nccl.h>
_Static_assert(UINT32 == (int)ncclUint32 && SUM == (int)ncclSum && sizeof(ncclUniqueId) == 128, "NCCL's constants");
_Static_assert(NON_BLOCKING == (int)CU_STREAM_NON_BLOCKING, "CUDA's constants");
#define DECLARE(name, ...) static unsigned (*name##_)(__VA_ARGS__) = name;
#else
typedef void *CUcontext, *CUstream, *ncclComm_t;
typedef unsigned long long CUdeviceptr;
typedef struct {
    char internal[128];
} ncclUniqueId;
#define DECLARE(name, ...) static unsigned (*name##_)(__VA_ARGS__);
#endif

#define CUDA_FUNCTIONS(X) \
    X(cuInit, unsigned) \
    X(cuDeviceGet, int *, int) \
    X(cuDeviceGetName, char *, int, int) \
    X(cuDevicePrimaryCtxRetain, CUcontext *, int) \
    X(cuCtxSetCurrent, CUcontext) \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t) \
    X(cuMemcpyHtoD_v2, CUdeviceptr, const void *, size_t) \
    X(cuMemcpyDtoH_v2, void *, CUdeviceptr, size_t) \
    X(cuStreamCreate, CUstream *, unsigned) \
    X(cuStreamSynchronize, CUstream)
#define NCCL_FUNCTIONS(X) \
    X(ncclGetUniqueId, ncclUniqueId *) \
    X(ncclCommInitRank, ncclComm_t *, int, ncclUniqueId, int) \
    X(ncclCommDestroy, ncclComm_t) \
    X(ncclGroupStart, void) \
    X(ncclGroupEnd, void) \
    X(ncclAllReduce, const void *, void *, size_t, unsigned, unsigned, ncclComm_t, CUstream) \
    X(ncclSend, const void *, size_t, unsigned, int, ncclComm_t, CUstream) \
    X(ncclRecv, void *, size_t, unsigned, int, ncclComm_t, CUstream)
CUDA_FUNCTIONS(DECLARE)
NCCL_FUNCTIONS(DECLARE)

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(2))
#define LOAD(name, ...) \
    if (!(name##_ = dlsym(library, #name))) FAIL("%s", dlerror());
#define CALL(name, ...) \
    do { \
        unsigned code = name##_(__VA_ARGS__); \
        if (code) FAIL(#name " returned %u", code); \
    } while (0)

static int rank;
static ncclComm_t comm;
static CUstream stream;
static CUdeviceptr input, output;

static void *open_library(const char *name) {
    void *library = dlopen(name, RTLD_NOW);
    if (!library) FAIL("%s", dlerror());
    return library;
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

// The runner bounds the wait.
static ncclUniqueId meet(const char *path) {
    ncclUniqueId id;
    FILE *file;
    if (rank == 0) {
        char *draft;
        CALL(ncclGetUniqueId, &id);
        if (asprintf(&draft, "%s.draft", path) < 0 || !(file = fopen(draft, "w")) || !fwrite(&id, sizeof id, 1, file) ||
            fclose(file) || rename(draft, path))
            FAIL("cannot write %s: %m", path);
    } else {
        while (!(file = fopen(path, "r"))) usleep(10000);
        if (!fread(&id, sizeof id, 1, file) || fclose(file)) FAIL("cannot read %s", path);
    }
    return id;
}

// It differs by round, so that what an earlier one left in NCCL's buffers cannot pass.
static uint32_t element(int of_rank, unsigned round, size_t at) {
    return (at + 1) * 2654435761u + round * 40503u + of_rank * 7919u;
}

static void start(int reduces, size_t count) {
    if (reduces) {
        CALL(ncclAllReduce, (void *)input, (void *)output, count, UINT32, SUM, comm, stream);
    } else {
        CALL(ncclGroupStart);
        CALL(ncclSend, (void *)input, count, UINT32, 1 - rank, comm, stream);
        CALL(ncclRecv, (void *)output, count, UINT32, 1 - rank, comm, stream);
        CALL(ncclGroupEnd);
    }
}

// Fills the input, and returns the mean time of a batch and the number of wrong elements after it.
static double run(int reduces, size_t count, int batch, uint32_t *host, size_t *wrong) {
    static unsigned round;
    round++;
    for (size_t at = 0; at < count; at++) host[at] = element(rank, round, at);
    CALL(cuMemcpyHtoD_v2, input, host, count * sizeof *host);
    // From pageable memory that call may return before the data is there.
    CALL(cuStreamSynchronize, NULL);
    start(1, 1);
    CALL(cuStreamSynchronize, stream);

    double began = microseconds();
    for (int done = 0; done < batch; done++) start(reduces, count);
    CALL(cuStreamSynchronize, stream);
    double mean = (microseconds() - began) / batch;

    CALL(cuMemcpyDtoH_v2, host, output, count * sizeof *host);
    for (size_t at = 0; at < count; at++)
        *wrong += host[at] != element(1 - rank, round, at) + (reduces ? element(rank, round, at) : 0);
    return mean;
}

int main(int count, char **arguments) {
    double began = microseconds();
    int probing = count == 3 && !strcmp(arguments[1], "probe"), device;
    if (!probing && count != 6) FAIL("usage: nccl-rank probe GPU | nccl-rank LIBNCCL GPU RANK MEETING_FILE SECONDS");
    void *library = open_library("libcuda.so.1");
    CUDA_FUNCTIONS(LOAD)
    CALL(cuInit, 0);
    CALL(cuDeviceGet, &device, atoi(arguments[2]));
    if (probing) {
        char name[256] = "";
        CALL(cuDeviceGetName, name, sizeof name - 1, device);
        return puts(name) < 0;
    }

    library = open_library(arguments[1]);
    NCCL_FUNCTIONS(LOAD)
    CUcontext context;
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    CALL(cuCtxSetCurrent, context);
    CALL(cuStreamCreate, &stream, NON_BLOCKING);
    CALL(cuMemAlloc_v2, &input, LARGEST);
    CALL(cuMemAlloc_v2, &output, LARGEST);
    uint32_t *host = malloc(LARGEST);
    if (!host) FAIL("out of memory");
    rank = atoi(arguments[3]);
    CALL(ncclCommInitRank, &comm, WORLD, meet(arguments[4]), rank);

    for (size_t bytes = 8; bytes <= LARGEST; bytes *= GROWTH) {
        double started = microseconds();
        for (int reduces = 1; reduces >= 0; reduces--) {
            size_t elements = bytes / sizeof *host, wrong = 0;
            if (bytes < LARGEST / GROWTH) run(reduces, elements, 1, host, &wrong);
            double mean = run(reduces, elements, bytes < 8 << 20 ? ITERATIONS : 1, host, &wrong);
            printf("{\"op\":\"%s\",\"bytes\":%zu,\"us\":%.1f,\"wrong\":%zu}\n", reduces ? "allreduce" : "sendrecv",
                   bytes, mean, wrong);
            fflush(stdout);
        }
        // Both ranks stop if either expects the next size to pass the limit.
        double now = microseconds(), next = (bytes < 8 << 20 ? 2 : GROWTH) * (now - started);
        *host = now + next - began > 0.9e6 * atoi(arguments[5]);
        CALL(cuMemcpyHtoD_v2, input, host, sizeof *host);
        CALL(cuStreamSynchronize, NULL);
        start(1, 1);
        CALL(cuStreamSynchronize, stream);
        CALL(cuMemcpyDtoH_v2, host, output, sizeof *host);
        if (*host) break;
    }
    CALL(ncclCommDestroy, comm);
    return 0;
}
