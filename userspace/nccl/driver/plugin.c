// Loads the plugin, and gives every version's calls one form.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdarg.h>

#include "driver.h"

enum { WARNING = 2, POISON = 0xa5, GUARD = 64 };

static void *library, *context;
static int version;
static union {
    void *any;
    ncclNet_v8_t *v8;
    ncclNet_v9_t *v9;
    ncclNet_v10_t *v10;
    ncclNet_v11_t *v11;
    ncclNet_v12_t *v12;
} net;

// A member that has one type in every version.
#define COMMON(member) \
    (version == 8 ? net.v8->member : version == 9 ? net.v9->member : SINCE_V10(member))
#define SINCE_V10(member) (version == 10 ? net.v10->member : SINCE_V11(member))
#define SINCE_V11(member) (version == 11 ? net.v11->member : net.v12->member)

static void print_log(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
    CHECK(subsystems && file && line);
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "NCCL %s %s\n", level == WARNING ? "WARN" : "INFO", text);
}

void *in_libnccl(size_t offset) {
    CHECK(options.libnccl && offset, "give --libnccl and the offset");
    void *libnccl = dlopen(options.libnccl, RTLD_NOW | RTLD_LOCAL);
    struct link_map *map;
    CHECK(libnccl && !dlinfo(libnccl, RTLD_DI_LINKMAP, &map), "%s", dlerror());
    return (void *)(map->l_addr + offset);
}

ncclResult_t plugin_load(void) {
    library = dlopen(options.plugin, RTLD_NOW | RTLD_LOCAL);
    CHECK(library, "%s", dlerror());
    if (options.adapter_at) {
        // NCCL's own code reads the table of version options.abi, and presents it as version 12.
        void *(*adapt)(void *library) = in_libnccl(options.adapter_at);
        net.any = adapt(library);
        version = 12;
    } else {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", options.abi);
        net.any = dlsym(library, symbol);
        version = options.abi;
    }
    CHECK(net.any, "the plugin lacks this version");
    ncclDebugLogger_t logger = (ncclDebugLogger_t)print_log;
    ncclNetCommConfig_v11_t config = {options.traffic_class};
    switch (version) {
    case 8: return net.v8->init(logger);
    case 9: return net.v9->init(logger);
    case 10: return net.v10->init(logger, NULL);
    default: return SINCE_V11(init)(&context, 1, &config, logger, NULL);
    }
}

void plugin_unload(void) {
    if (version >= 11) OK(SINCE_V11(finalize)(context));
    CHECK(!dlclose(library));
}

// Fetches the properties as `p`, checks that nothing beyond them was written, and prints those of every version.
#define PRINT_V8(TYPE, table) \
    struct { TYPE fields; unsigned char guard[GUARD]; } padded; \
    memset(&padded, POISON, sizeof padded); \
    TYPE *p = &padded.fields; \
    OK(table->getProperties(options.dev, p)); \
    for (int i = 0; i < GUARD; i++) CHECK(padded.guard[i] == POISON); \
    printf("name=%s pciPath=%s guid=%lu ptrSupport=%d regIsGlobal=%d speed=%d port=%d latency=%g maxComms=%d " \
           "maxRecvs=%d netDeviceType=%d netDeviceVersion=%d", \
           p->name, p->pciPath ? p->pciPath : "none", p->guid, p->ptrSupport, p->regIsGlobal, p->speed, p->port, \
           p->latency, p->maxComms, p->maxRecvs, p->netDeviceType, p->netDeviceVersion)
#define PRINT_V9(TYPE, table) \
    PRINT_V8(TYPE, table); \
    printf(" forceFlush=%d ndevs=%d dev=%d maxP2pBytes=%zu maxCollBytes=%zu", p->forceFlush, p->vProps.ndevs, \
           p->vProps.devs[0], p->maxP2pBytes, p->maxCollBytes)
#define PRINT_V11(TYPE, table) \
    PRINT_V9(TYPE, table); \
    printf(" maxMultiRequestSize=%d", p->maxMultiRequestSize)

void net_print_properties(void) {
    int devices = 0;
    OK(COMMON(devices)(&devices));
    printf("plugin=%s devices=%d ", COMMON(name), devices);
    if (version == 8) {
        PRINT_V8(ncclNetProperties_v8_t, net.v8);
    } else if (version == 9) {
        PRINT_V9(ncclNetProperties_v9_t, net.v9);
    } else if (version == 10) {
        PRINT_V9(ncclNetProperties_v10_t, net.v10);
    } else if (version == 11) {
        PRINT_V11(ncclNetProperties_v11_t, net.v11);
    } else {
        PRINT_V11(ncclNetProperties_v12_t, net.v12);
        printf(" railId=%d planeId=%d", p->railId, p->planeId);
    }
    putchar('\n');
}

ncclResult_t net_listen(int dev, void *handle, void **listener) {
    switch (version) {
    case 8: return net.v8->listen(dev, handle, listener);
    case 9: return net.v9->listen(dev, handle, listener);
    case 10: return net.v10->listen(dev, handle, listener);
    default: return SINCE_V11(listen)(context, dev, handle, listener);
    }
}

ncclResult_t net_connect(void *handle, void **comm) {
    ncclNetDeviceHandle_t *offload = NULL;
    ncclNetCommConfig_v10_t config = {options.traffic_class};
    switch (version) {
    case 8: return net.v8->connect(options.dev, handle, comm, &offload);
    case 9: return net.v9->connect(options.dev, handle, comm, &offload);
    case 10: return net.v10->connect(options.dev, &config, handle, comm, &offload);
    default: return SINCE_V11(connect)(context, options.dev, handle, comm, &offload);
    }
}

ncclResult_t net_isend(void *comm, void *data, size_t size, int tag, void *memory, void **request) {
    void *profiler = NULL;
    switch (version) {
    case 8: return net.v8->isend(comm, data, size, tag, memory, request);
    case 9: return net.v9->isend(comm, data, size, tag, memory, request);
    case 10: return net.v10->isend(comm, data, size, tag, memory, &profiler, request);
    default: return SINCE_V11(isend)(comm, data, size, tag, memory, &profiler, request);
    }
}

ncclResult_t net_irecv(void *comm, int count, void **data, size_t *sizes, int *tags, void *memory, void **request) {
    void *memories[GROUP_MAX + 1], *profilers[GROUP_MAX + 1] = {0};
    int narrow[GROUP_MAX + 1];
    for (int i = 0; i < count; i++) memories[i] = memory, narrow[i] = sizes[i];
    switch (version) {
    case 8: return net.v8->irecv(comm, count, data, narrow, tags, memories, request);
    case 9: return net.v9->irecv(comm, count, data, sizes, tags, memories, request);
    case 10: return net.v10->irecv(comm, count, data, sizes, tags, memories, profilers, request);
    default: return SINCE_V11(irecv)(comm, count, data, sizes, tags, memories, profilers, request);
    }
}

ncclResult_t net_accept(void *listener, void **comm) { return COMMON(accept)(listener, comm, NULL); }

ncclResult_t net_register(void *comm, void *data, size_t size, int kind, void **memory) {
    return COMMON(regMr)(comm, data, size, kind, memory);
}

ncclResult_t net_deregister(void *comm, void *memory) { return COMMON(deregMr)(comm, memory); }

ncclResult_t net_iflush(void *comm, void *data, int size, void *memory, void **request) {
    return COMMON(iflush)(comm, 1, &data, &size, &memory, request);
}

ncclResult_t net_test(void *request, int *done, int *sizes) { return COMMON(test)(request, done, sizes); }

ncclResult_t net_close_send(void *comm) { return COMMON(closeSend)(comm); }

ncclResult_t net_close_recv(void *comm) { return COMMON(closeRecv)(comm); }

ncclResult_t net_close_listen(void *listener) { return COMMON(closeListen)(listener); }
