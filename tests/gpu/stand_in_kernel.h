// braid's kernel, compiled for the CPU. One thread plays every block, and takes their commands late and in any order.

// Bytes of host memory that the kernel has read or written, and of its own that it has computed.
uint64_t stand_in_crossed, stand_in_computed;

static uint64_t reach(uint64_t address, size_t len) {
    pthread_mutex_lock(&mutex);
    Memory *memory = find((void *)address, len);
    rule(memory || unified, "the kernel touched what is neither pinned nor the device's");
    stand_in_crossed += memory && memory->is_pinned ? len : 0;
    pthread_mutex_unlock(&mutex);
    return memory ? (uintptr_t)memory->bytes + (address - (uintptr_t)memory->address) : address;
}

#define DEVICE static inline
#define SHARED
#define THREAD 0
#define THREADS 1
#define SYNC()
#define FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define PAUSE() abort()
#define AT(address, len) reach(address, len)
#define load_16(at) (rule((at) % 16 == 0, "a misaligned load"), *(Pack *)(at))
#define store_16(at, pack) (rule((at) % 16 == 0, "a misaligned store"), *(Pack *)(at) = (pack))
#define POISON POISON_COMMAND
#include "../../userspace/gpu/kernel/commands.c"
#undef POISON

static void run_kernel(void *argument) {
    volatile Queue *queue = argument;
    unsigned seed = queue->finished[0][0];
    for (unsigned running = (1 << BLOCKS) - 1, misses = 0; running;) {
        unsigned block = rand_r(&seed) % BLOCKS;
        u64 finished = queue->finished[block][0], index = finished * BLOCKS + block;
        volatile Command *next = &queue->commands[index % CAPACITY];
        if (!(running >> block & 1) || next->sequence != index + 1) {
            if (++misses % (4 * BLOCKS) == 0) usleep(rand_r(&seed) % LATE_US);
            continue;
        }
        __atomic_fetch_add(&stand_in_computed, next->kind >= SCALE ? next->len : 0, __ATOMIC_SEQ_CST);
        running ^= (step(queue, block, finished) == END) << block;
    }
    pthread_mutex_lock(&mutex);
    dead |= copies_left > 0 && --copies_left == 0;
    pthread_mutex_unlock(&mutex);
}
