// Options, and the list of cases. Two processes, ranks 0 and 1, run the same cases.
#define _GNU_SOURCE
#include <getopt.h>
#include <stdarg.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

struct options options = {.abi = 12, .traffic_class = -1, .sizes = "64,4K,64K,1M"};

void fail(const char *file, int line, const char *what, const char *format, ...) {
    va_list details;
    va_start(details, format);
    fprintf(stderr, "error: rank %d, v%d, %s:%d: %s: ", options.rank, options.abi, file, line, what);
    vfprintf(stderr, format, details);
    fputc('\n', stderr);
    fflush(stdout);
    _exit(1);
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    {"properties", net_print_properties},
    {"setup", case_setup},
    {"in-flight", case_in_flight},
    {"short", case_short},
    {"larger", case_larger},
    {"grouped", case_grouped},
    {"many", case_many},
    {"self", case_self},
    {"watch", case_watch},
    {"misuse", case_misuse},
    {"too-long", case_too_long},
    {"close-pending", case_close_pending},
    {"close-at-once", case_close_at_once},
    {"aborted", case_aborted},
    {"reload", case_reload},
    {"fork", case_fork},
    {"exit", case_exit},
    {"dead-peer", case_dead_peer},
    {"pingpong", bench_pingpong},
    {"stream", bench_stream},
};

static _Noreturn void usage(void) {
    fputs("usage: nccl-driver --plugin LIBRARY --rank 0|1 --meet IP:PORT|/SOCKET [--abi 8..12] [--traffic-class N]\n"
          "                   [--cuda] [--dev N] [--sizes 64,4K,1M] [--iters N] [--libnccl LIBRARY --adapter-at OFFSET] CASE...\n"
          "       nccl-driver --libnccl LIBRARY [--load-at OFFSET] --init-at OFFSET [--finalize-at OFFSET]\n"
          "       nccl-driver --libnccl LIBRARY --topology XML --search-at OFFSET...\n"
          "cases:",
          stderr);
    for (size_t i = 0; i < LENGTH(cases); i++) fprintf(stderr, " %s", cases[i].name);
    fputc('\n', stderr);
    exit(2);
}

static long number(long least, long most) {
    char *end;
    long value = strtol(optarg, &end, 0);
    if (end == optarg || *end || value < least || value > most) usage();
    return value;
}

static void parse_options(int argc, char **argv) {
    static const struct option flags[] = {
        {"plugin", 1, 0, 'p'},      {"rank", 1, 0, 'r'},       {"meet", 1, 0, 'm'},
        {"abi", 1, 0, 'a'},         {"sizes", 1, 0, 's'},      {"iters", 1, 0, 'i'},
        {"cuda", 0, 0, 'c'},        {"libnccl", 1, 0, 'l'},    {"traffic-class", 1, 0, 't'},
        {"finalize-at", 1, 0, 'F'}, {"adapter-at", 1, 0, 'A'}, {"init-at", 1, 0, 'I'},
        {"dev", 1, 0, 'd'},         {"load-at", 1, 0, 'L'},    {"search-at", 1, 0, 'S'},
        {"topology", 1, 0, 'T'},    {0},
    };
    size_t searches = 0;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        switch (flag) {
        case 'c': options.cuda = true; break;
        case 'p': options.plugin = optarg; break;
        case 'm': options.meet = optarg; break;
        case 'l': options.libnccl = optarg; break;
        case 's': options.sizes = optarg; break;
        case 'r': options.rank = number(0, 1); break;
        case 'a': options.abi = number(8, 12); break;
        case 'i': options.iters = number(1, 100000000); break;
        case 't': options.traffic_class = number(-1, INT32_MAX); break;
        case 'A': options.adapter_at = number(1, INT32_MAX); break;
        case 'I': options.init_at = number(1, INT32_MAX); break;
        case 'F': options.finalize_at = number(1, INT32_MAX); break;
        case 'L': options.load_at = number(1, INT32_MAX); break;
        case 'S': options.search_at[searches++ % LENGTH(options.search_at)] = number(1, INT32_MAX); break;
        case 'T': options.topology = optarg; break;
        case 'd': options.dev = number(0, 15); break;
        default: usage();
        }
    }
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    parse_options(argc, argv);
    if (options.init_at || options.topology) {
        options.topology ? run_nccl_search() : run_nccl_loader();
        return 0;
    }
    if (!options.plugin || optind == argc) usage();
    if (options.cuda) enter_context();
    OK(plugin_load());
    for (char **name = argv + optind; *name; name++) {
        size_t i = 0;
        while (i < LENGTH(cases) && strcmp(cases[i].name, *name)) i++;
        if (i == LENGTH(cases)) usage();
        double start = seconds();
        cases[i].run();
        fprintf(stderr, "passed %s in %.2f s\n", *name, seconds() - start);
    }
    plugin_unload();
    return 0;
}
