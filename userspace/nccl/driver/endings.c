// Set-up, misuse, and every way for a comm, a plugin or a process to end.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

// The entries of /proc/self/task, with "." and "..".
enum { ONE_THREAD = 3 };

enum { PENDING = 8, STEP = 512 * 1024, SEGMENT = 256 * 1024, TAG = 3 };

static ncclResult_t finish_connect(void *handle, void **comm) {
    ncclResult_t result;
    for (*comm = NULL; (result = net_connect(handle, comm)) == ncclSuccess && !*comm;) sched_yield();
    return result;
}

// Neither call waits for the other side's, and a connector that is never accepted fails.
void case_setup(void) {
    struct duplex *kept = open_duplexes(1, SOME_TRAFFIC_BUFFER, OTHER_RANK);
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *comm = NULL, *request = NULL;
    OK(net_listen(0, handle, &listener));
    for (int i = 0; i < 10; i++) OK(net_accept(listener, &comm));
    CHECK(!comm);
    exchange(handle, sizeof handle);
    OK(finish_connect(handle, &comm));
    OK(net_isend(comm, kept->out.buffer, STEP, TAG, NULL, &request));
    barrier();
    OK(net_close_listen(listener));
    EXPECT(ncclRemoteError, finish(request, NULL));
    OK(net_close_send(comm));
    check_carries_traffic(kept);
    close_duplexes(kept, 1);
}

// NCCL is aborted between two calls of `connect`. Since version 11 it also leaves a listener behind.
void case_aborted(void) {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *comm;
    OK(net_listen(0, handle, &listener));
    exchange(handle, sizeof handle);
    OK(net_connect(handle, &comm));
    CHECK(!comm && count_entries("/proc/self/task") > ONE_THREAD);
    barrier();
    if (options.abi < 11) OK(net_close_listen(listener));
    plugin_unload();
    // The runner bounds the wait.
    while (count_entries("/proc/self/task") > ONE_THREAD) usleep(10000);
    OK(plugin_load());
}

void case_misuse(void) {
    struct duplex *duplex = open_duplexes(1, SOME_TRAFFIC_BUFFER, OTHER_RANK);
    struct end *in = &duplex->in;
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *object = NULL, *data[GROUP_MAX + 1] = {0}, *requests[NCCL_NET_MAX_REQUESTS];
    size_t sizes[GROUP_MAX + 1] = {0};
    int tags[GROUP_MAX + 1] = {0};
    fill((unsigned char *)handle, sizeof handle, 1);
    EXPECT(ncclInvalidUsage, net_connect(handle, &object));
    EXPECT(ncclInvalidArgument, net_listen(1, handle, &object));
    EXPECT(ncclInvalidUsage, net_register(in->comm, in->buffer, 8, NCCL_PTR_CUDA, &object));
    EXPECT(ncclInvalidArgument, net_irecv(in->comm, GROUP_MAX + 1, data, sizes, tags, in->memory, &object));
    EXPECT(ncclInvalidArgument, net_isend(duplex->out.comm, NULL, 8, TAG, duplex->out.memory, &object));
    EXPECT(ncclInvalidArgument, net_isend(in->comm, in->buffer, 8, TAG, in->memory, &object));
    EXPECT(ncclInvalidArgument, net_test(NULL, &(int){0}, NULL));

    // One request too many is told to come back later.
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++) requests[i] = post_recv(in, 0, 0, TAG);
    OK(net_irecv(in->comm, 1, data, sizes, tags, in->memory, &object));
    CHECK(!object);
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++) OK(finish(post_send(&duplex->out, 0, 0, TAG), NULL));
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++) OK(finish(requests[i], NULL));
    check_carries_traffic(duplex);
    close_duplexes(duplex, 1);
}

// Ranks that disagree on a count.
void case_too_long(void) {
    struct duplex *duplex = open_duplexes(1, STEP, OTHER_RANK);
    bool peer_has_device = options.cuda;
    exchange(&peer_has_device, sizeof peer_has_device);
    // With a device at either end, the message's first segment may overtake its length.
    size_t may_land = options.cuda || peer_has_device ? SEGMENT : 0;
    fill(duplex->out.buffer, STEP, 1);
    upload(&duplex->out, 0, STEP);
    if (options.rank == 0) {
        ncclResult_t result = finish(post_send(&duplex->out, 0, STEP, TAG), NULL);
        // It learns either of the lengths or of the receiver's giving up.
        CHECK(result == ncclInvalidUsage || result == ncclRemoteError, "%d", result);
    } else {
        EXPECT(ncclInvalidUsage, finish(post_recv(&duplex->in, 0, STEP - 1, TAG), NULL));
        download(&duplex->in, 0, STEP);
        const unsigned char *held = duplex->in.buffer, *message = duplex->out.buffer;
        for (size_t at = 0; at < STEP; at++) CHECK(!held[at] || (at < may_land && held[at] == message[at]), "%zu", at);
    }
    barrier();
    close_duplexes(duplex, 1);
}

struct pending {
    void *sends[PENDING], *recvs[PENDING];
};

// Returns in mid-stream. The last request each way has a tag that nothing matches, so it is certainly pending.
static struct pending start_streaming(struct duplex *duplex) {
    struct pending pending;
    memset(duplex->out.buffer, 1, PENDING * STEP);
    upload(&duplex->out, 0, PENDING * STEP);
    for (int i = 0; i < PENDING; i++) {
        int unmatched = i == PENDING - 1;
        pending.recvs[i] = post_recv(&duplex->in, i * STEP, STEP, TAG + unmatched);
        pending.sends[i] = post_send(&duplex->out, i * STEP, STEP, TAG - unmatched);
    }
    for (int received = 0, sent = 0; !received || !sent; sched_yield()) {
        if (!received) OK(net_test(pending.recvs[0], &received, NULL));
        if (!sent) OK(net_test(pending.sends[0], &sent, NULL));
    }
    barrier();
    return pending;
}

static void expect_remote_errors(struct duplex *duplex, struct pending *pending) {
    EXPECT(ncclRemoteError, finish(pending->recvs[PENDING - 1], NULL));
    EXPECT(ncclRemoteError, finish(pending->sends[PENDING - 1], NULL));
    void *request;
    EXPECT(ncclRemoteError, net_isend(duplex->out.comm, duplex->out.registered, 8, TAG, duplex->out.memory, &request));
}

// One rank aborts a communicator in mid-stream. The other's requests fail, and another communicator goes on.
void case_close_pending(void) {
    struct duplex *kept = open_duplexes(1, SOME_TRAFFIC_BUFFER, OTHER_RANK);
    for (int aborter = 0; aborter < 2; aborter++) {
        struct duplex *duplex = open_duplexes(1, PENDING * STEP, OTHER_RANK);
        struct pending pending = start_streaming(duplex);
        if (options.rank != aborter) {
            expect_remote_errors(duplex, &pending);
        } else if (aborter == 0) {
            // NCCL's order, with time for packets to arrive between freeing the buffers and closing the comms.
            struct duplex comms = *duplex;
            OK(net_deregister(comms.out.comm, comms.out.memory));
            OK(net_deregister(comms.in.comm, comms.in.memory));
            duplex->out.comm = duplex->out.memory = duplex->in.comm = duplex->in.memory = NULL;
            close_duplexes(duplex, 1);
            check_carries_traffic(kept);
            OK(net_close_send(comms.out.comm));
            OK(net_close_recv(comms.in.comm));
            continue;
        } else {
            // Closing alone must do as well.
            OK(net_close_send(duplex->out.comm));
            OK(net_close_recv(duplex->in.comm));
            duplex->out.comm = duplex->out.memory = duplex->in.comm = duplex->in.memory = NULL;
        }
        close_duplexes(duplex, 1);
        check_carries_traffic(kept);
    }
    close_duplexes(kept, 1);
}

// A receiver that closes the moment it has its message may overtake its own acknowledgement.
void case_close_at_once(void) {
    enum { COMMS = 60 };
    struct duplex *all = open_duplexes(COMMS, 80 * KIB, OTHER_RANK);
    for (int i = 0; i < COMMS; i++) {
        size_t size = i % 3 ? 64 : 80 * KIB;
        if (options.rank == 0) {
            OK(finish(post_send(&all[i].out, 0, size, TAG), NULL));
        } else {
            OK(finish(post_recv(&all[i].in, 0, size, TAG), NULL));
            OK(net_deregister(all[i].in.comm, all[i].in.memory));
            OK(net_close_recv(all[i].in.comm));
            all[i].in.comm = all[i].in.memory = NULL;
        }
    }
    close_duplexes(all, COMMS);
}

// NCCL unloads the plugin with its last communicator. Only rank 1 does at first, so a new endpoint meets an old one.
void case_reload(void) {
    int descriptors = 0;
    for (int round = 0; round < 3; round++) {
        struct duplex *duplex = open_duplexes(1, SOME_TRAFFIC_BUFFER, OTHER_RANK);
        check_carries_traffic(duplex);
        close_duplexes(duplex, 1);
        if (round == 0 && options.rank == 0) continue;
        plugin_unload();
        int open = count_entries("/proc/self/fd");
        if (!descriptors) descriptors = open;
        CHECK(open == descriptors, "one unload left %d descriptors, and another %d", descriptors, open);
        // A thread stays listed for a moment after it has been joined.
        for (double deadline = seconds() + 10; count_entries("/proc/self/task") > ONE_THREAD; usleep(1000)) {
            CHECK(seconds() < deadline, "a thread outlived the plugin");
        }
        OK(plugin_load());
    }
}

// A data loader's worker, which exits in the ordinary way.
void case_fork(void) {
    struct duplex *duplex = open_duplexes(1, SOME_TRAFFIC_BUFFER, OTHER_RANK);
    pid_t child = fork();
    if (!child) exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    check_carries_traffic(duplex);
    close_duplexes(duplex, 1);
}

// Rank 1 exits without closing anything. What it took counts as sent, and what it will never send fails.
void case_exit(void) {
    struct duplex *duplex = open_duplexes(1, STEP, OTHER_RANK);
    void *never = post_recv(&duplex->in, 0, 0, TAG + 1);
    barrier();
    if (options.rank == 1) {
        OK(finish(post_recv(&duplex->in, 0, STEP, TAG), NULL));
        exit(0);
    }
    OK(finish(post_send(&duplex->out, 0, STEP, TAG), NULL));
    EXPECT(ncclRemoteError, finish(never, NULL));
    close_duplexes(duplex, 1);
}

// Rank 1 is killed in mid-stream.
void case_dead_peer(void) {
    struct duplex *duplex = open_duplexes(1, PENDING * STEP, OTHER_RANK);
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *comm = NULL;
    OK(net_listen(0, handle, &listener));
    exchange(handle, sizeof handle);
    struct pending pending = start_streaming(duplex);
    if (options.rank == 1) raise(SIGKILL);
    await_peer_exit();
    ncclResult_t first = net_connect(handle, &comm);
    CHECK(!comm && (first == ncclSuccess || first == ncclRemoteError));
    expect_remote_errors(duplex, &pending);
    EXPECT(ncclRemoteError, finish_connect(handle, &comm));
    OK(net_close_listen(listener));
    close_duplexes(duplex, 1);
}
