// A stand-in for libcuda.so.1, for tests on a machine with no GPU. A run on it is never a run on a GPU.
//
// Device addresses fault if the host touches them. Each stream is a thread that starts its copies late. What the real
// driver refuses is refused; what it would let pass, and braid must still never do, aborts the process.
//
//   STAND_IN_CUDA_INIT=CODE     cuInit returns this
//   STAND_IN_CUDA_DIES_AFTER=N  the context dies, as after a kernel's fault, once N copies or kernels have ended
//   STAND_IN_CUDA_WATCHED=1     abort if an asynchronous copy could show a 128-byte line's flag before its data
//   STAND_IN_CUDA_UNIFIED=1     the host's memory passes for the device's, so that an RDMA device in software reaches it
//   STAND_IN_CUDA_NO_COPIES=1   abort at any asynchronous copy
//   STAND_IN_CUDA_EXCLUSIVE=1   a thread that waits for a stream holds up every other's calls, as NVIDIA/nccl#803 reports
//   STAND_IN_CUDA_FORGETS=WHO   streams do not wait for events: with 1 braid's, with 2 the program's
#include "stand_in_device.h"
#include "stand_in_kernel.h"

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

int cuInit(unsigned flags) {
    int code = flags ? INVALID_VALUE : setting("STAND_IN_CUDA_INIT", OK);
    pthread_mutex_lock(&mutex);
    if (!code && !initialised++) {
        copies_left = setting("STAND_IN_CUDA_DIES_AFTER", -1);
        watched = setting("STAND_IN_CUDA_WATCHED", 0);
        unified = setting("STAND_IN_CUDA_UNIFIED", 0);
    }
    pthread_mutex_unlock(&mutex);
    return code;
}

int cuGetErrorString(int code, const char **text) {
    *text = code <= LAUNCH_FAILED ? "an error of the stand-in" : NULL;
    return *text ? OK : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) {
    LOCKED;
    *count = GPUS;
    return OK;
}
int cuDeviceGet(int *gpu, int ordinal) {
    LOCKED;
    *gpu = ordinal;
    return (unsigned)ordinal < GPUS ? OK : INVALID_DEVICE;
}
int cuDeviceGetName(char *name, int len, int gpu) {
    LOCKED;
    snprintf(name, len, "stand-in %d, not a GPU", gpu);
    return OK;
}
int cuDevicePrimaryCtxRetain(Context **context, int gpu) {
    LOCKED;
    *context = &contexts[gpu];
    return OK;
}
int cuCtxGetCurrent(Context **context) {
    LOCKED;
    *context = depth ? CURRENT : NULL;
    return OK;
}
int cuCtxSetCurrent(Context *context) {
    LOCKED;
    depth -= depth > 0;
    if (context) stack[depth++] = context;
    return OK;
}
int cuCtxPopCurrent_v2(Context **context) {
    LOCKED;
    if (!depth) return INVALID_CONTEXT;
    *context = stack[--depth];
    return OK;
}

int cuCtxPushCurrent_v2(Context *context) {
    LOCKED;
    rule(depth < 16, "contexts are pushed and never popped");
    stack[depth++] = context;
    return OK;
}

#ifndef AN_OLD_DRIVER
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return OK;
}
#endif

int cuPointerGetAttribute(int *value, int attribute, uint64_t address) {
    LOCKED;
    Memory *memory = find((void *)address, 1);
    rule(attribute == DEVICE_ORDINAL || attribute == RDMA_CAPABLE, "an unknown attribute of a pointer");
    if (memory) *value = attribute == RDMA_CAPABLE ? unified : memory->gpu;
    return memory ? OK : INVALID_VALUE;
}

int cuMemAlloc_v2(uint64_t *address, size_t len) {
    IN_CONTEXT;
    spares_captures();
    return allocate(address, len, 0);
}
int cuMemHostAlloc(void **host, size_t len, unsigned flags) {
    IN_CONTEXT;
    synchronise();
    return flags & ~HOST_ALLOC_FLAGS ? INVALID_VALUE : allocate(host, len, 1);
}

int cuMemFree_v2(uint64_t address) {
    IN_CONTEXT;
    synchronise();
    Memory *memory = find((void *)address, 1);
    rule(memory && !memory->is_pinned && memory->address == (char *)address, "freeing what is not an allocation");
    munmap(memory->bytes, memory->len);
    memory->len = 0;
    return OK;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    rule(flags == NON_BLOCKING, "a stream that waits for the default stream");
    *stream = new_stream(CURRENT);
    return OK;
}

int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    IN_CONTEXT;
    *least = 0, *greatest = -5;
    return OK;
}
int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    int code = cuStreamCreate(stream, flags);
    if (!code) (*stream)->is_braids = priority < 0;
    return code;
}

static void await_event(void *argument) {
    Event *event = argument;
    pthread_mutex_lock(&mutex);
    while (event->stream->ended < event->upto) pthread_cond_wait(&idle, &mutex);
    pthread_mutex_unlock(&mutex);
    free(event);
}
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    IN_CONTEXT;
    rule(event->stream && !flags, "a wait for an event that was never recorded");
    stream = named(stream);
    if (setting("STAND_IN_CUDA_FORGETS", 0) == (stream->is_braids ? 1 : 2)) return OK;
    return enqueue(stream, (Work){.call = await_event, .to = memcpy(malloc(sizeof *event), event, sizeof *event)});
}

int cuModuleLoadData(const char **module, const char *image) {
    IN_CONTEXT;
    synchronise();
    *module = image;
    return OK;
}
int cuModuleGetFunction(void **function, const char *module, const char *name) {
    IN_CONTEXT;
    *function = strstr(module, name);
    return *function ? OK : INVALID_VALUE;
}
int cuLaunchKernel(void *function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, Stream *stream, char ***arguments, void **extra) {
    IN_CONTEXT;
    rule(function && blocks == BLOCKS && y * z * ty * tz == 1 && threads <= 512 && !shared && !extra, "an odd launch");
    Memory *queue = find(*arguments[0], sizeof(Queue));
    rule(queue && queue->is_pinned, "a queue that is not pinned");
    return enqueue(named(stream), (Work){.call = run_kernel, .to = *arguments[0]});
}

int cuCtxGetDevice(int *gpu) {
    IN_CONTEXT;
    *gpu = CURRENT - contexts;
    return OK;
}
int cuPointerSetAttribute(const void *value, int attribute, uint64_t address) {
    IN_CONTEXT;
    return value && attribute && find((void *)address, 1) ? OK : INVALID_VALUE;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    IN_CONTEXT;
    *status = named(stream)->capturing;
    return OK;
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    rule(flags == DISABLE_TIMING, "an event that keeps time, which is slow");
    *event = calloc(1, sizeof **event);
    (*event)->context = CURRENT;
    return OK;
}

int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT;
    stream = named(stream);
    if (stream->context != event->context) return INVALID_HANDLE;
    rule(!stream->capturing, "an event was recorded into a graph");
    *event = (Event){event->context, stream, stream->queued};
    return OK;
}

int cuEventQuery(Event *event) {
    IN_CONTEXT;
    spares_captures();
    rule(event->stream != NULL, "a query of an event that was never recorded");
    return event->stream->ended >= event->upto ? OK : NOT_READY;
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t len, Stream *stream) {
    return copy(stream, 1, from, to, len, 1, len);
}
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t len, Stream *stream) {
    return copy(stream, 0, to, from, len, 1, len);
}

int cuMemcpy2DAsync_v2(const Copy2D *c, Stream *stream) {
    rule(c->from.type == ON_HOST && c->to.type == ON_DEVICE && c->from.pitch == c->to.pitch &&
             !(c->from.x | c->from.y | c->to.x | c->to.y),
         "a 2D copy other than from the host to the device, at one pitch");
    return copy(stream, 1, c->from.host, c->to.device, c->width, c->height, c->to.pitch);
}

// braid calls none of the rest. They let a test play the application.

static int copy_now(void *to, const void *from, size_t len) {
    return to && from && memcpy(to, from, len) ? OK : INVALID_VALUE;
}
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t len) {
    IN_CONTEXT;
    return copy_now(device_bytes(to, len), from, len);
}
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t len) {
    IN_CONTEXT;
    return copy_now(to, device_bytes(from, len), len);
}

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    LOCKED;
    *value = attribute == WRITES_ORDERING ? ORDERED_FOR_OWNER : attribute == RDMA_SUPPORTED && gpu < GPUS;
    return OK;
}

int cuStreamSynchronize(Stream *stream) {
    IN_CONTEXT;
    excluding = setting("STAND_IN_CUDA_EXCLUSIVE", 0);
    for (stream = named(stream); stream->first;) pthread_cond_wait(&idle, &mutex);
    excluding = 0;
    return pthread_cond_broadcast(&idle);
}

int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t len, Stream *stream) {
    IN_CONTEXT;
    Work work = {.to = device_bytes(to, len), .from = device_bytes(from, len), .width = len, .height = 1, .pitch = len};
    return work.to && work.from ? enqueue(named(stream), work) : INVALID_VALUE;
}

// A function that does not return stands for a kernel that spins.
int cuLaunchHostFunc(Stream *stream, void (*call)(void *), void *argument) {
    IN_CONTEXT;
    return enqueue(named(stream), (Work){.call = call, .to = argument});
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    IN_CONTEXT;
    captures += !mode;
    stream->capturing = 1;
    return OK;
}
int cuStreamEndCapture(Stream *stream, void **graph) {
    IN_CONTEXT;
    captures = stream->capturing = 0;
    *graph = stream;
    return OK;
}
