// `braid bench pingpong` and `stream` through the plugin: the same batches, windows and clock, and data checked outside
// the timed part. A comm holds 32 receives, so a deeper window is dealt round several comms, as NCCL's channels are.
#include "driver.h"

enum { DATA = 1, START = 2, DEPTH = NCCL_NET_MAX_REQUESTS, ALIGNMENT = 64 };

#define CLAMP(value, least, most) MIN(MAX(value, (size_t)(least)), (size_t)(most))

struct run {
    size_t bytes, stride, iters, warmup;
    // Messages between two checks, each with a buffer of its own.
    size_t batch;
    struct duplex *duplexes, *control;
    size_t comms;
    double *times;
    size_t timed, wrong;
};

static struct duplex *comm_of(struct run *r, size_t i) { return &r->duplexes[i % r->comms]; }

static size_t offset_of(struct run *r, size_t i) { return i / r->comms * r->stride; }

static void *send_one(struct run *r, size_t i) {
    return post_send(&comm_of(r, i)->out, offset_of(r, i), r->bytes, DATA);
}

static void *recv_one(struct run *r, size_t i) {
    return post_recv(&comm_of(r, i)->in, offset_of(r, i), r->bytes, DATA);
}

// `braid bench` spins while it waits, so this does not yield as the proxy would.
static void spin(void *request) {
    for (int done = 0; !done;) OK(net_test(request, &done, NULL));
}

// Through the plugin, as in `braid bench`, so that neither rank goes to sleep just before the timed part.
static void meet_in_band(struct run *r) {
    void *receive = post_recv(&r->control->in, 0, 0, START);
    spin(post_send(&r->control->out, 0, 0, START));
    spin(receive);
}

static void pingpong_batch(struct run *r, size_t count, bool timed) {
    void **recvs = calloc(2 * count, sizeof *recvs), **sends = recvs + count;
    for (size_t i = 0; i < count; i++) recvs[i] = recv_one(r, i);
    meet_in_band(r);
    void *lead_in = post_recv(&r->control->in, 0, 0, DATA);
    if (options.rank == 1) spin(lead_in);
    void *lead_out = post_send(&r->control->out, 0, 0, DATA);
    if (options.rank == 0) spin(lead_in);
    for (size_t i = 0; i < count; i++) {
        double start = options.rank == 0 ? seconds() : 0;
        if (options.rank == 0) sends[i] = send_one(r, i);
        spin(recvs[i]);
        if (options.rank == 1) sends[i] = send_one(r, i);
        else if (timed) r->times[r->timed++] = seconds() - start;
    }
    spin(lead_out);
    for (size_t i = 0; i < count; i++) spin(sends[i]);
    free(recvs);
}

static size_t send_window(size_t bytes) { return CLAMP(16 * MIB / MAX(bytes, 1), 2, 512); }

// Rank 1 sends, so that rank 0 keeps the time.
static void stream_batch(struct run *r, size_t count, bool timed) {
    bool sends = options.rank == 1;
    void *(*post)(struct run *, size_t) = sends ? send_one : recv_one;
    void **requests = calloc(count, sizeof *requests), *start = sends ? post_recv(&r->control->in, 0, 0, DATA) : NULL;
    size_t window = MIN(count, send_window(r->bytes) * (sends ? 1 : 2));
    for (size_t i = 0; !sends && i < window; i++) requests[i] = post(r, i);
    meet_in_band(r);
    double last = seconds();
    if (sends) spin(start);
    else start = post_send(&r->control->out, 0, 0, DATA);
    for (size_t i = 0; sends && i < window; i++) requests[i] = post(r, i);
    for (size_t i = 0; i < count; i++) {
        spin(requests[i]);
        if (!sends && timed) {
            double now = seconds();
            r->times[r->timed++] = now - last;
            last = now;
        }
        if (i + window < count) requests[i + window] = post(r, i + window);
    }
    if (!sends) spin(start);
    free(requests);
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void report(const char *op, struct run *r) {
    size_t theirs = r->wrong;
    exchange(&theirs, sizeof theirs);
    if (options.rank == 0) {
        double total = 0;
        for (size_t i = 0; i < r->timed; i++) total += r->times[i];
        qsort(r->times, r->timed, sizeof *r->times, ascending);
        double mean = total / r->timed, p50 = r->times[r->timed / 2], p99 = r->times[r->timed * 99 / 100];
        printf("{\"op\":\"%s\",\"abi\":%d,\"bytes\":%zu,\"iters\":%zu,\"p50_us\":%.2f,\"p99_us\":%.2f,\"mean_us\":%.2f,"
               "\"algbw_gbit\":%.4f,\"wrong\":%zu}\n",
               op, options.abi, r->bytes, r->timed, p50 * 1e6, p99 * 1e6, mean * 1e6, r->bytes * 8e-9 / mean,
               r->wrong + theirs);
    }
    CHECK(!r->wrong && !theirs, "wrong data arrived");
}

static void measure(bool streams, size_t bytes) {
    struct run r = {bytes, .stride = (MAX(bytes, 1) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT};
    r.iters = options.iters ? (size_t)options.iters : CLAMP((streams ? 1024 : 64) * MIB / r.stride, 20, 20000);
    r.warmup = CLAMP(r.iters / 10, 1, 1000);
    r.batch = streams ? CLAMP(256 * MIB / MAX(bytes, 1), 1, MIN(65536, r.iters))
                      : CLAMP(256 * KIB / MAX(bytes, 1), 1, 256);
    r.comms = ((streams ? 2 * send_window(bytes) : r.batch) + DEPTH - 1) / DEPTH;
    r.duplexes = open_duplexes(r.comms, offset_of(&r, r.batch) + r.stride, OTHER_RANK);
    r.control = open_duplexes(1, ALIGNMENT, OTHER_RANK);
    r.times = calloc(r.iters, sizeof *r.times);
    bool sends = !streams || options.rank == 1, receives = !streams || options.rank == 0;
    for (size_t first = 0, count; first < r.warmup + r.iters; first += count) {
        bool timed = first >= r.warmup;
        count = MIN(r.batch, r.warmup + (timed ? r.iters : 0) - first);
        for (size_t i = 0; i < count; i++) {
            struct duplex *duplex = comm_of(&r, i);
            size_t offset = offset_of(&r, i);
            if (sends) fill(duplex->out.buffer + offset, bytes, first + i), upload(&duplex->out, offset, bytes);
            if (receives) memset(duplex->in.buffer + offset, 0, bytes), upload(&duplex->in, offset, bytes);
        }
        (streams ? stream_batch : pingpong_batch)(&r, count, timed);
        meet_in_band(&r);
        for (size_t i = 0; receives && i < count; i++) {
            download(&comm_of(&r, i)->in, offset_of(&r, i), bytes);
            r.wrong += count_wrong(comm_of(&r, i)->in.buffer + offset_of(&r, i), bytes, first + i);
        }
    }
    report(streams ? "stream" : "pingpong", &r);
    close_duplexes(r.duplexes, r.comms);
    close_duplexes(r.control, 1);
    free(r.times);
}

static void measure_each_size(bool streams) {
    // It keeps the connection, and what congestion control has learnt, from size to size.
    struct duplex *kept = open_duplexes(1, ALIGNMENT, OTHER_RANK);
    for (char *next = (char *)options.sizes; *next; next += *next == ',') {
        const char *digits = next;
        size_t bytes = strtoul(next, &next, 10);
        bool has_digits = next > digits;
        const char *units = "KMG", *unit = *next ? strchr(units, *next) : NULL;
        if (unit) bytes <<= 10 * (unit - units + 1), next++;
        CHECK(has_digits && (!*next || *next == ','), "bad --sizes; expected a list such as 64,4K,1M");
        CHECK(bytes <= 1024 * MIB, "NCCL sends at most 1G at a time");
        measure(streams, bytes);
    }
    close_duplexes(kept, 1);
}

void bench_pingpong(void) { measure_each_size(false); }

void bench_stream(void) { measure_each_size(true); }
