// The parts of NVIDIA's library that need no GPU. They read nothing from a communicator for which zeros will not do.
#include "driver.h"

// Larger than any release's communicator, XML tree or graph.
static void *zeros(void) { return calloc(1, 256 * MIB); }

// NCCL's own loader finds the plugin by NCCL_NET_PLUGIN, initialises it and unloads it, twice. Old releases load it in a call
// of its own, and never unload it.
void run_nccl_loader(void) {
    for (int round = 0; round < 2; round++) {
        void *communicator = zeros();
        if (options.load_at && !round) OK(((ncclResult_t(*)(void))in_libnccl(options.load_at))());
        OK(((ncclResult_t(*)(void *))in_libnccl(options.init_at))(communicator));
        if (options.finalize_at) OK(((ncclResult_t(*)(void *))in_libnccl(options.finalize_at))(communicator));
        free(communicator);
    }
}

// NCCL's own search for rings, on the host that a file describes. It logs the channels that it finds.
void run_nccl_search(void) {
    enum { READ, BUILD, PATHS, TRIM, INIT, COMPUTE, PRINT, RING = 4, CHANNELS_MAX = 16, XML_NODES = 1024 };
    ncclResult_t (*call[LENGTH(options.search_at)])(void *, void *, long);
    for (size_t i = 0; i < LENGTH(call); i++) call[i] = in_libnccl(options.search_at[i]);
    void *system, *communicator = zeros();
    int *xml = zeros(), *graph = zeros();
    // Newer releases begin the tree with its count and its capacity.
    if (options.abi > 8) xml[1] = XML_NODES;
    OK(call[READ]((void *)options.topology, xml, 1));
    OK(call[BUILD](xml, &system, 0));
    OK(call[PATHS](system, NULL, 0));
    OK(call[TRIM](system, communicator, 0));
    OK(call[PATHS](system, NULL, 0));
    OK(call[INIT](system, NULL, 0));
    // A graph begins with its number, its pattern, two switches, and the least and the most channels.
    graph[1] = RING, graph[4] = 1, graph[5] = CHANNELS_MAX;
    OK(call[COMPUTE](system, graph, 0));
    OK(call[PRINT](system, graph, 0));
}
