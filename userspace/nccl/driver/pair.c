// The other rank: a socket in place of NCCL's bootstrap, and comms set up and taken down in NCCL's order.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/un.h>
#include <unistd.h>

#include "driver.h"

enum { MEET_SECONDS = 30, RETRY_MICROSECONDS = 10000 };

static int meet(void) {
    CHECK(options.meet, "this case needs --meet");
    union { struct sockaddr any; struct sockaddr_un local; struct sockaddr_in inet; } at = {0};
    socklen_t len = options.meet[0] == '/' ? sizeof at.local : sizeof at.inet;
    if (options.meet[0] == '/') {
        at.local.sun_family = AF_UNIX;
        CHECK(strlen(options.meet) < sizeof at.local.sun_path);
        strcpy(at.local.sun_path, options.meet);
    } else {
        char ip[16];
        unsigned short port;
        CHECK(sscanf(options.meet, "%15[^:]:%hu", ip, &port) == 2 && inet_aton(ip, &at.inet.sin_addr), "bad --meet");
        at.inet.sin_family = AF_INET;
        at.inet.sin_port = htons(port);
    }
    int on = 1;
    for (double deadline = seconds() + MEET_SECONDS;; usleep(RETRY_MICROSECONDS)) {
        int own = socket(at.any.sa_family, SOCK_STREAM, 0);
        setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        setsockopt(own, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        if (options.rank == 0) {
            CHECK(!bind(own, &at.any, len) && !listen(own, 1), "%s", strerror(errno));
            int peer = accept(own, NULL, NULL);
            close(own);
            if (at.any.sa_family == AF_UNIX) unlink(options.meet);
            return peer;
        }
        if (!connect(own, &at.any, len)) return own;
        CHECK(seconds() < deadline, "rank 0 is not at %s: %s", options.meet, strerror(errno));
        close(own);
    }
}

static int peer(void) {
    static int descriptor = -1;
    return descriptor < 0 ? descriptor = meet() : descriptor;
}

void exchange(void *bytes, size_t len) {
    CHECK(send(peer(), bytes, len, MSG_NOSIGNAL) == (ssize_t)len, "the other rank has gone");
    CHECK(recv(peer(), bytes, len, MSG_WAITALL) == (ssize_t)len, "the other rank has gone");
}

void barrier(void) { exchange(&(char){0}, 1); }

void await_peer_exit(void) { CHECK(recv(peer(), &(char){0}, 1, 0) <= 0); }

struct duplex *open_duplexes(int count, size_t size, enum far_end far_end) {
    struct duplex *all = calloc(count, sizeof *all);
    char(*handles)[NCCL_NET_HANDLE_MAXSIZE] = calloc(count, sizeof *handles);
    void **listeners = calloc(count, sizeof *listeners);
    for (int i = 0; i < count; i++) {
        OK(net_listen(options.dev, handles[i], &listeners[i]));
        CHECK(listeners[i]);
    }
    if (far_end == OTHER_RANK) exchange(handles, count * sizeof *handles);
    // Connecting from the last and accepting from the first shows that comms pair by handle, not by order.
    for (int missing = 2 * count; missing; sched_yield()) {
        for (int i = 0, last = count - 1; i < count; i++, last--) {
            if (!all[last].out.comm) {
                OK(net_connect(handles[last], &all[last].out.comm));
                missing -= all[last].out.comm != NULL;
            }
            if (all[i].in.comm) continue;
            OK(net_accept(listeners[i], &all[i].in.comm));
            if (all[i].in.comm) {
                OK(net_close_listen(listeners[i]));
                missing--;
            }
        }
    }
    for (int i = 0; i < count; i++) {
        all[i].size = size;
        register_buffer(&all[i].out, size);
        register_buffer(&all[i].in, size);
    }
    free(handles);
    free(listeners);
    return all;
}

// Skips a comm that is already null.
void close_duplexes(struct duplex *all, int count) {
    for (struct duplex *duplex = all; duplex < all + count; duplex++) {
        free_buffer(&duplex->out, duplex->size);
        if (duplex->out.comm) OK(net_close_send(duplex->out.comm));
        free_buffer(&duplex->in, duplex->size);
        if (duplex->in.comm) OK(net_close_recv(duplex->in.comm));
    }
    free(all);
}

void *post_send(struct end *end, size_t offset, size_t size, int tag) {
    void *request = NULL;
    OK(net_isend(end->comm, end->registered + offset, size, tag, end->memory, &request));
    CHECK(request);
    return request;
}

void *post_recv(struct end *end, size_t offset, size_t size, int tag) {
    void *data = end->registered + offset, *request = NULL;
    OK(net_irecv(end->comm, 1, &data, &size, &tag, end->memory, &request));
    CHECK(request);
    return request;
}

// The proxy yields whenever a pass over its requests finds nothing done.
ncclResult_t finish(void *request, int *sizes) {
    for (int done = 0;; sched_yield()) {
        ncclResult_t result = net_test(request, &done, sizes);
        if (result != ncclSuccess || done) return result;
    }
}
