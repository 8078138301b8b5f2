// A stand-in for NCCL's proxy thread: it loads a net plugin and drives it. See docs/contributing/testing.md.
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, "" __VA_ARGS__))
#define EXPECT(expected, call) \
    do { \
        ncclResult_t got = (call); \
        if (got != (expected)) fail(__FILE__, __LINE__, #call, "returned %d, not %s", got, #expected); \
    } while (0)
#define OK(call) EXPECT(ncclSuccess, call)

enum { GROUP_MAX = 8 };

// main.c
extern struct options {
    const char *plugin, *meet, *libnccl, *sizes, *topology;
    int abi, rank, traffic_class, iters, dev;
    bool cuda;
    // Of functions in libnccl that it does not export.
    size_t adapter_at, init_at, finalize_at, load_at, search_at[7];
} options;
_Noreturn void fail(const char *file, int line, const char *what, const char *format, ...);
double seconds(void);

// libnccl.c
void run_nccl_loader(void), run_nccl_search(void);

// plugin.c: the calls of version options.abi.
ncclResult_t plugin_load(void);
void plugin_unload(void);
void *in_libnccl(size_t offset);
void net_print_properties(void);
ncclResult_t net_listen(int dev, void *handle, void **listener);
ncclResult_t net_connect(void *handle, void **comm);
ncclResult_t net_accept(void *listener, void **comm);
ncclResult_t net_register(void *comm, void *data, size_t size, int kind, void **memory);
ncclResult_t net_deregister(void *comm, void *memory);
ncclResult_t net_isend(void *comm, void *data, size_t size, int tag, void *memory, void **request);
ncclResult_t net_irecv(void *comm, int count, void **data, size_t *sizes, int *tags, void *memory, void **request);
ncclResult_t net_iflush(void *comm, void *data, int size, void *memory, void **request);
ncclResult_t net_test(void *request, int *done, int *sizes);
ncclResult_t net_close_send(void *comm);
ncclResult_t net_close_recv(void *comm);
ncclResult_t net_close_listen(void *listener);

// buffers.c: a comm's registered buffer, and patterns to put in it.
struct end {
    void *comm, *memory;
    // What the driver reads and writes, and what the plugin is given. With --cuda the second is a copy on the device.
    unsigned char *buffer, *registered;
};
void enter_context(void);
void register_buffer(struct end *, size_t size);
void free_buffer(struct end *, size_t size);
void upload(struct end *, size_t offset, size_t len);
void download(struct end *, size_t offset, size_t len);
void fill(unsigned char *bytes, size_t len, uint64_t seed);
size_t count_wrong(const unsigned char *bytes, size_t len, uint64_t seed);

// pair.c: the other rank, and comms to it.
// A comm each way, each with a registered buffer of `size` bytes.
struct duplex {
    struct end out, in;
    size_t size;
};
enum far_end { OTHER_RANK, THIS_PROCESS };
void exchange(void *bytes, size_t len);
void barrier(void);
void await_peer_exit(void);
struct duplex *open_duplexes(int count, size_t size, enum far_end);
void close_duplexes(struct duplex *, int count);
void *post_send(struct end *, size_t offset, size_t size, int tag);
void *post_recv(struct end *, size_t offset, size_t size, int tag);
ncclResult_t finish(void *request, int *sizes);

// traffic.c: checked messages both ways on some comms, pipelined as the proxy does.
struct traffic {
    // Receives on each comm, how many of them are in flight, and the buffers in each.
    int steps, depth, group;
    // Messages take these sizes in turn.
    const size_t *sizes;
    size_t size_count;
    // Of each receive; with 0, that of its message.
    size_t capacity;
    // No request is tested until both ranks have `depth` in flight.
    bool fill_first;
};
size_t traffic_buffer_size(const struct traffic *);
void run_traffic(const struct traffic *, struct duplex *, int count, enum far_end);
void check_carries_traffic(struct duplex *);
enum { SOME_TRAFFIC_BUFFER = 1 << 20 };
int count_entries(const char *directory);

// The cases.
void case_in_flight(void), case_short(void), case_larger(void), case_grouped(void), case_many(void), case_self(void);
void case_watch(void);
void case_setup(void), case_misuse(void), case_too_long(void), case_close_pending(void), case_close_at_once(void);
void case_aborted(void), case_reload(void), case_fork(void), case_exit(void), case_dead_peer(void);
void bench_pingpong(void), bench_stream(void);
