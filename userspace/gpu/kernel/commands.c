// braid's one kernel. It carries out the commands that the host puts in pinned memory, until one tells it to end.
//
// Block b takes commands b, b + BLOCKS and so on. The host gives no command before those that it depends on have ended.
// The arithmetic is that of collective/src/reduce, bit for bit. The tests' stand-in for the driver compiles this file for
// the CPU. The layouts and numbers are also in src/queue.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

enum { BLOCKS = 8, CAPACITY = 512 };
enum { NOTHING, END, COPY, POISON, SCALE, COMBINE, FOLD };
enum { BYTES, F16, BF16, F32, F64 };

typedef struct {
    // The command's index plus one, which the host writes last.
    u64 sequence;
    u64 to, from, len;
    // Between the blocks of a fold, or the bits of SCALE's factor.
    u64 stride_or_factor;
    u32 kind, type, averages;
    // The ranks that are in the destination, and in the source. A fold has a block for each of those.
    u32 counts[2], unused;
} Command;

typedef struct {
    Command commands[CAPACITY];
    // The commands that each block has finished, in a cache line of its own.
    u64 finished[BLOCKS][8];
} Queue;

// Up to 16 bytes of elements, and zeros after them.
typedef struct {
    u64 low, high;
} Pack;

#ifdef __CUDA__
#define DEVICE static inline __attribute__((device, always_inline))
#define SHARED __attribute__((shared))
#define THREAD __nvvm_read_ptx_sreg_tid_x()
#define THREADS __nvvm_read_ptx_sreg_ntid_x()
#define SYNC() __syncthreads()
#define FENCE() asm volatile("membar.sys;" ::: "memory")
#define PAUSE()
#define AT(address, len) (address)

// Volatile, since the cache of this block's multiprocessor may hold what the host or another block has since changed.
DEVICE Pack load_16(u64 at) {
    Pack pack;
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(pack.low), "=l"(pack.high) : "l"(at) : "memory");
    return pack;
}
DEVICE void store_16(u64 at, Pack pack) {
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(pack.low), "l"(pack.high) : "memory");
}
#endif

DEVICE Pack load(u64 at, u32 width) {
    if (width == 16) return load_16(at);
    Pack pack = {0, 0};
    pack.low = width == 8   ? *(volatile u64 *)at
               : width == 4 ? *(volatile u32 *)at
               : width == 2 ? *(volatile unsigned short *)at
                            : *(volatile unsigned char *)at;
    return pack;
}

DEVICE void store(u64 at, u32 width, Pack pack) {
    if (width == 16) store_16(at, pack);
    if (width == 8) *(volatile u64 *)at = pack.low;
    if (width == 4) *(volatile u32 *)at = pack.low;
    if (width == 2) *(volatile unsigned short *)at = pack.low;
    if (width == 1) *(volatile unsigned char *)at = pack.low;
}

#define CAST(name, From, To) \
    DEVICE To name(From from) { \
        To to; \
        __builtin_memcpy(&to, &from, sizeof to); \
        return to; \
    }
CAST(to_float, u32, float)
CAST(of_float, float, u32)
CAST(to_double, u64, double)
CAST(of_double, double, u64)

DEVICE u32 round_off(u32 bits, u32 count) { return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

// The difference between the exponent biases of f32 and f16.
#define REBIAS ((127u - 15) << 23)

DEVICE float widen(u32 type, u32 bits) {
    if (type == F32) return to_float(bits);
    if (type == BF16) return to_float(bits << 16);
    u32 magnitude = bits & 0x7fff;
    u32 subnormal = of_float(to_float(of_float(0.5f) + magnitude) - 0.5f);
    u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * REBIAS : REBIAS);
    return to_float((bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
}

DEVICE u32 narrow(u32 type, float value) {
    u32 bits = of_float(value), magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return type == F32 ? 0x7fc00000 : type == BF16 ? 0x7fc0 : 0x7e00;
    if (type == F32) return bits;
    if (type == BF16) return round_off(bits, 16);
    u32 subnormal = of_float(to_float(magnitude) + 0.5f) - of_float(0.5f), normal = round_off(magnitude - REBIAS, 13);
    return (bits >> 16 & 0x8000) | (magnitude < (0x400 << 13) + REBIAS ? subnormal : normal < 0x7c00 ? normal : 0x7c00);
}

// To the type's significant bits.
DEVICE float round_float(u32 type, float value) {
    u32 dropped = type == BF16 ? 16 : 13;
    return type == F32 ? value : to_float(round_off(of_float(value), dropped) << dropped);
}
#define round_double(type, value) (value)

#define MEAN(Float) \
    DEVICE Float mean_##Float(u32 type, Float a, Float b, u32 in_a, u32 in_b) { \
        (void)type; \
        Float least = a < b ? a : b, most = a < b ? b : a; \
        Float scale = least < -1 || most > 1 ? (Float)0x1p-32 : 1, of_a = in_a * scale, of_b = in_b * scale; \
        Float mean = (round_##Float(type, a * of_a) + round_##Float(type, b * of_b)) / (of_a + of_b); \
        mean = mean < least ? least : mean; \
        return mean > most ? most : mean; \
    }
MEAN(float)
MEAN(double)

DEVICE u64 element(Pack pack, u32 index, u32 size) {
    u32 bit = 8 * size * index;
    return (bit < 64 ? pack.low : pack.high) >> bit % 64 & ~0ull >> (64 - 8 * size);
}

DEVICE void set_element(Pack *pack, u32 index, u32 size, u64 bits) {
    u32 bit = 8 * size * index;
    if (bit < 64) pack->low |= bits << bit;
    else pack->high |= bits << bit % 64;
}

// SCALE or COMBINE. `type` is a constant wherever this is inlined.
DEVICE Pack combine(const Command *c, u32 type, u32 size, Pack own, Pack other, u32 in_own, u32 in_other) {
    Pack result = {0, 0};
    for (u32 index = 0; index < 16 / size; index++) {
        u64 bits = element(own, index, size), others = element(other, index, size);
        double factor = to_double(c->stride_or_factor);
        if (type == F64) {
            double a = to_double(bits), b = to_double(others);
            bits = of_double(c->kind == SCALE ? b * factor : c->averages ? mean_double(type, a, b, in_own, in_other) : a + b);
            bits = (bits & ~0ull >> 1) > 0x7ff0000000000000ull ? 0x7ff8000000000000ull : bits;
        } else {
            float a = widen(type, bits), b = widen(type, others);
            bits = narrow(type, c->kind == SCALE ? b * (float)factor : c->averages ? mean_float(type, a, b, in_own, in_other) : a + b);
        }
        set_element(&result, index, size, bits);
    }
    return result;
}

DEVICE Pack compute(const Command *c, u32 type, u64 to, u64 from, u32 width) {
    u32 size = type == F64 ? 8 : type == F32 ? 4 : 2;
    Pack own = load(to, width);
    if (c->kind != FOLD) return combine(c, type, size, own, load(from, width), c->counts[0], c->counts[1]);
    if (size > 2) {
        for (u32 block = 0; block < c->counts[1]; block++)
            own = combine(c, type, size, own, load(from + block * c->stride_or_factor, width), block + 1, 1);
        return own;
    }
    float sums[8], divisor = 0x1p-16f * (c->averages ? 1 + c->counts[1] : 1);
    for (u32 index = 0; index < 8; index++) sums[index] = widen(type, element(own, index, 2)) * 0x1p-16f;
    for (u32 block = 0; block < c->counts[1]; block++) {
        Pack other = load(from + block * c->stride_or_factor, width);
        for (u32 index = 0; index < 8; index++) sums[index] += widen(type, element(other, index, 2)) * 0x1p-16f;
    }
    Pack result = {0, 0};
    for (u32 index = 0; index < 8; index++) set_element(&result, index, 2, narrow(type, sums[index] / divisor));
    return result;
}

DEVICE void run(const Command *c) {
    u64 stride = c->kind == FOLD ? c->stride_or_factor : 0;
    u64 to = AT(c->to, c->len), from = AT(c->from, c->len + (stride ? (c->counts[1] - 1) * stride : 0));
    // The widest access that the addresses allow, and then narrower ones for what is left.
    u64 done = 0, odd = to | from | stride | 16;
    for (u32 width = odd & -odd; done < c->len; width /= 2) {
        u64 end = c->len & ~(u64)(width - 1);
        for (u64 at = done + (u64)THREAD * width; at < end; at += (u64)THREADS * width) {
            Pack pack = {~0ull, ~0ull};
            if (c->kind == COPY) pack = load(from + at, width);
            else if (c->type == F16) pack = compute(c, F16, to + at, from + at, width);
            else if (c->type == BF16) pack = compute(c, BF16, to + at, from + at, width);
            else if (c->type == F32) pack = compute(c, F32, to + at, from + at, width);
            else if (c->type == F64) pack = compute(c, F64, to + at, from + at, width);
            store(to + at, width, pack);
        }
        done = end;
    }
}

// Runs the block's next command, and returns its kind.
DEVICE u32 step(volatile Queue *queue, u32 block, u64 finished) {
    SHARED u64 words[sizeof(Command) / 8];
    u64 index = finished * BLOCKS + block;
    volatile u64 *next = (volatile u64 *)&queue->commands[index % CAPACITY];
    if (THREAD == 0) {
        while (*next != index + 1) PAUSE();
        FENCE();
    }
    SYNC();
    for (u32 word = THREAD; word < sizeof(Command) / 8; word += THREADS) words[word] = next[word];
    SYNC();
    Command command;
    __builtin_memcpy(&command, words, sizeof command);
    if (command.len) run(&command);
    FENCE();
    SYNC();
    if (THREAD == 0) queue->finished[block][0] = finished + 1;
    return command.kind;
}

#ifdef __CUDA__
extern "C" __attribute__((global, launch_bounds(512))) void braid_commands(volatile Queue *queue) {
    u32 block = __nvvm_read_ptx_sreg_ctaid_x();
    for (u64 finished = queue->finished[block][0]; step(queue, block, finished) != END;) finished++;
}
#endif
