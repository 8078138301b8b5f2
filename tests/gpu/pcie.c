// The path between the host and a GPU: the median time of a copy and the rate of all, by memory, direction, size, and how many
// threads copy at once. The driver is loaded at run time, so it builds with no CUDA toolkit.
//
//   pcie GPU [quick]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { AT_ONCE_MAX = 4, COPIES_MAX = 200, NON_BLOCKING = 1 };

static void *library, *context;
static pthread_barrier_t together;

// Every argument of the functions that are used here fits a register, and is passed as one.
#define CUDA(name, a, b, c, d) \
    do { \
        static __thread int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t); \
        if (!function && !(function = dlsym(library, #name))) fail(dlerror(), 0); \
        int code = function((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d)); \
        if (code) fail(#name, code); \
    } while (0)

static _Noreturn void fail(const char *what, int code) {
    fprintf(stderr, "%s failed (%d)\n", what, code);
    exit(1);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

typedef struct {
    void *stream, *host[2];
    uint64_t device;
    int is_pinned, is_up, copies;
    size_t len;
    double began, ended, times[COPIES_MAX];
} Lane;

static void copy(const Lane *l) {
    void *host = l->host[l->is_pinned];
    if (l->is_pinned && l->is_up) CUDA(cuMemcpyHtoDAsync_v2, l->device, host, l->len, l->stream);
    if (l->is_pinned && !l->is_up) CUDA(cuMemcpyDtoHAsync_v2, host, l->device, l->len, l->stream);
    if (!l->is_pinned && l->is_up) CUDA(cuMemcpyHtoD_v2, l->device, host, l->len, 0);
    if (!l->is_pinned && !l->is_up) CUDA(cuMemcpyDtoH_v2, host, l->device, l->len, 0);
    // From pageable memory the call may return before the data is there.
    CUDA(cuStreamSynchronize, l->is_pinned ? l->stream : NULL, 0, 0, 0);
}

static void *run(void *argument) {
    Lane *lane = argument;
    CUDA(cuCtxSetCurrent, context, 0, 0, 0);
    copy(lane);
    pthread_barrier_wait(&together);
    lane->ended = lane->began = microseconds();
    for (int done = 0; done < lane->copies; done++) {
        copy(lane);
        double now = microseconds();
        lane->times[done] = now - lane->ended;
        lane->ended = now;
    }
    return NULL;
}

static int compare(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int count, char **arguments) {
    static Lane lanes[AT_ONCE_MAX];
    int device, is_quick = count > 2;
    size_t largest = is_quick ? 4096 : 64 << 20;
    if (count < 2 || !(library = dlopen("libcuda.so.1", RTLD_NOW))) fail("usage: pcie GPU [quick]; loading the driver", 0);
    CUDA(cuInit, 0, 0, 0, 0);
    CUDA(cuDeviceGet, &device, atoi(arguments[1]), 0, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, device, 0, 0);
    CUDA(cuCtxSetCurrent, context, 0, 0, 0);
    for (Lane *lane = lanes; lane < lanes + AT_ONCE_MAX; lane++) {
        CUDA(cuStreamCreate, &lane->stream, NON_BLOCKING, 0, 0);
        CUDA(cuMemAlloc_v2, &lane->device, largest, 0, 0);
        CUDA(cuMemHostAlloc, &lane->host[1], largest, 0, 0);
        if (!(lane->host[0] = malloc(largest))) fail("malloc", 0);
        memset(lane->host[0], 1, largest);
    }
    const char *ways[] = {"to host", "to GPU", "both"};
    puts("  memory direction at once      bytes  median µs  GB/s in all");
    for (int is_pinned = 1; is_pinned >= 0; is_pinned--)
        for (int way = 0; way < 3; way++)
            for (int at_once = way == 2 ? 2 : 1; at_once <= AT_ONCE_MAX; at_once *= way == 2 ? 2 : AT_ONCE_MAX)
                for (size_t len = 4; len <= largest; len *= 16) {
                    pthread_t threads[AT_ONCE_MAX];
                    int copies = is_quick || len > 1 << 20 ? 5 : COPIES_MAX;
                    pthread_barrier_init(&together, NULL, at_once);
                    for (int at = 0; at < at_once; at++) {
                        Lane *lane = &lanes[at];
                        lane->is_pinned = is_pinned, lane->is_up = way == 2 ? at % 2 : way;
                        lane->len = len, lane->copies = copies;
                        if (pthread_create(&threads[at], NULL, run, lane)) fail("pthread_create", 0);
                    }
                    double first = 1e300, last = 0;
                    for (int at = 0; at < at_once; at++) {
                        pthread_join(threads[at], NULL);
                        first = lanes[at].began < first ? lanes[at].began : first;
                        last = lanes[at].ended > last ? lanes[at].ended : last;
                    }
                    pthread_barrier_destroy(&together);
                    qsort(lanes->times, copies, sizeof *lanes->times, compare);
                    printf("%8s %9s %7d %10zu %10.1f %12.3f\n", is_pinned ? "pinned" : "pageable", ways[way], at_once, len,
                           lanes->times[copies / 2], (double)len * copies * at_once / (last - first) / 1e3);
                }
    return 0;
}
