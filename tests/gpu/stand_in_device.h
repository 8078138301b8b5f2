// The stand-in's memory and streams, beneath the driver's functions in stand_in_cuda.c.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    OK,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NOT_INITIALIZED,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    LAUNCH_FAILED = 719
};
// The driver's flags and attributes, with the values of cuda.h.
enum {
    NON_BLOCKING = 1,
    DISABLE_TIMING = 2,
    RELAXED = 2,
    ON_HOST = 1,
    ON_DEVICE = 2,
    HOST_ALLOC_FLAGS = 7,
    DEVICE_ORDINAL = 9,
    RDMA_CAPABLE = 15,
    RDMA_SUPPORTED = 116,
    WRITES_ORDERING = 118,
    ORDERED_FOR_OWNER = 100
};
enum { GPUS = 2, LINE = 128, FLAG = 8, LATE_US = 200, POISON = 0xdb };

typedef struct Context {
    struct Stream *legacy;
} Context;
typedef struct Work {
    struct Work *next;
    void (*call)(void *);
    char *to, *from, *snapshot;
    size_t width, height, pitch;
} Work;
typedef struct Stream {
    Context *context;
    Work *first, *last;
    uint64_t queued, ended;
    int capturing, is_braids;
    pthread_cond_t work;
} Stream;
typedef struct {
    Context *context;
    Stream *stream;
    uint64_t upto;
} Event;
typedef struct Memory {
    struct Memory *next;
    char *address, *bytes;
    size_t len;
    int gpu, is_pinned;
} Memory;
typedef struct {
    size_t x, y;
    int type;
    char *host;
    uint64_t device;
    void *array;
    size_t pitch;
} End;
typedef struct {
    End from, to;
    size_t width, height;
} Copy2D;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t idle = PTHREAD_COND_INITIALIZER;
static Context contexts[GPUS];
static Memory *memories;
static long pending, copies_left = -1;
static int initialised, dead, captures, watched, unified, excluding;
static __thread Context *stack[16];
static __thread int depth, capture_mode;

static void rule(int kept, const char *text) {
    if (kept) return;
    fprintf(stderr, "stand-in CUDA driver: broken rule: %s\n", text);
    abort();
}

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}
#define LOCKED \
    __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&mutex); \
    while (excluding) pthread_cond_wait(&idle, &mutex); \
    if (!initialised) return NOT_INITIALIZED
#define IN_CONTEXT \
    LOCKED; \
    if (!depth) return INVALID_CONTEXT; \
    if (dead) return LAUNCH_FAILED
#define CURRENT stack[depth - 1]

static void spares_captures(void) {
    rule(!captures || capture_mode == RELAXED, "a call spoilt a graph that another thread is capturing");
}

// As the real driver may, when memory is pinned or freed.
static void synchronise(void) {
    spares_captures();
    while (pending) pthread_cond_wait(&idle, &mutex);
}

static Memory *find(const void *start, size_t len) {
    for (Memory *memory = memories; memory; memory = memory->next) {
        size_t offset = (uintptr_t)start - (uintptr_t)memory->address;
        if (offset < memory->len && len <= memory->len - offset) return memory;
    }
    return NULL;
}

static char *device_bytes(uint64_t address, size_t len) {
    Memory *memory = find((void *)address, len);
    if (!memory && unified) return (char *)address;
    return memory && !memory->is_pinned ? memory->bytes + (address - (uintptr_t)memory->address) : NULL;
}

static size_t span(const Work *work) { return (work->height - 1) * work->pitch + work->width; }

static void run_copy(Work *work) {
    if (work->snapshot) {
        rule(!memcmp(work->snapshot, work->from, span(work)), "a copy's source changed before it ended");
        for (size_t at = 0; watched && at + LINE <= work->width; at += LINE)
            rule(!memcmp(work->to + at, work->from + at, LINE - FLAG), "a flag was copied along with its data");
    }
    for (size_t at = 0; at < span(work); at += work->pitch) memcpy(work->to + at, work->from + at, work->width);
    dead = copies_left > 0 && --copies_left == 0;
}

static void *run_stream(void *argument) {
    Stream *stream = argument;
    unsigned seed = 1;
    pthread_mutex_lock(&mutex);
    for (;;) {
        while (!stream->first) pthread_cond_wait(&stream->work, &mutex);
        Work *work = stream->first;
        pthread_mutex_unlock(&mutex);
        usleep(rand_r(&seed) % LATE_US);
        if (work->call && !dead) work->call(work->to);
        pthread_mutex_lock(&mutex);
        if (!work->call && !dead) run_copy(work);
        stream->first = work->next;
        stream->ended++;
        free(work->snapshot);
        free(work);
        pending--;
        pthread_cond_broadcast(&idle);
    }
    return NULL;
}

static Stream *new_stream(Context *context) {
    Stream *stream = calloc(1, sizeof *stream);
    pthread_t thread;
    stream->context = context;
    pthread_cond_init(&stream->work, NULL);
    rule(!pthread_create(&thread, NULL, run_stream, stream), "no thread for a stream");
    return stream;
}

static Stream *named(Stream *stream) {
    if (!stream && !CURRENT->legacy) CURRENT->legacy = new_stream(CURRENT);
    return stream ? stream : CURRENT->legacy;
}

static int enqueue(Stream *stream, Work work) {
    Work *queued = memcpy(malloc(sizeof work), &work, sizeof work);
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    stream->queued++;
    pending++;
    return pthread_cond_signal(&stream->work);
}

static int copy(Stream *stream, int to_device, const char *host, uint64_t device, size_t width, size_t height,
                size_t pitch) {
    IN_CONTEXT;
    Work work = {.width = width, .height = height, .pitch = pitch};
    rule(width && height, "an empty copy");
    rule(!getenv("STAND_IN_CUDA_NO_COPIES"), "a copy by the driver, which can wait behind the program's own");
    char *bytes = device_bytes(device, span(&work));
    if (!bytes || pitch < width) return INVALID_VALUE;
    rule((uintptr_t)stream > 2, "a copy on a default stream, which waits for kernels");
    if (stream->context != CURRENT) return INVALID_HANDLE;
    Memory *pinned = find(host, span(&work));
    rule(pinned && pinned->is_pinned, "an asynchronous copy with pageable memory, which may block");
    work.to = to_device ? bytes : (char *)host;
    work.from = to_device ? (char *)host : bytes;
    if (to_device)
        work.snapshot = memcpy(malloc(span(&work)), host, span(&work));
    else
        memset(work.to, POISON, width);
    return enqueue(stream, work);
}

static int allocate(void *out, size_t len, int is_pinned) {
    if (!len) return INVALID_VALUE;
    char *bytes = len >> 36 ? NULL : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!bytes || bytes == MAP_FAILED) return OUT_OF_MEMORY;
    char *address = is_pinned || unified ? bytes : mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Memory memory = {memories, address, bytes, len, CURRENT - contexts, is_pinned};
    memories = memcpy(malloc(sizeof memory), &memory, sizeof memory);
    memcpy(out, &address, sizeof address);
    return OK;
}
