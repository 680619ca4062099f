// The PTX instructions that our kernels use, as NVIDIA's PTX ISA manual defines them.
// A function has its instruction's name, and takes the operands in the same order.

inline size_t __cvta_generic_to_shared(const void *place) {
    return (const char *)place - (const char *)fake::gpu.dynamic_shared;
}

namespace ptx {

inline void *shared_chunk(unsigned address) {
    if (address % 16 || address + 16ul > fake::gpu.dynamic_shared_bytes) __trap();
    return (char *)fake::gpu.dynamic_shared + address;
}

// Conversions

inline unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
inline void cvt_f32_f16(float &to, uint16_t bits) { to = __ushort_as_half(bits); }
inline void cvt_rn_f16_f32(uint16_t &to, float x) { to = __half_as_ushort(x); }

#if __CUDA_ARCH__ >= 800
#define SINCE_SM_80
#else
#define SINCE_SM_80 __attribute__((error("needs sm_80"), noinline))
#endif

SINCE_SM_80 inline void cvt_rn_bf16_f32(uint16_t &to, float x) {
    to = x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

SINCE_SM_80 inline void cvt_rna_tf32_f32(unsigned &to, float x) {
    to = x != x ? 0x7fffe000 : (bits_of(x) + 0x1000) & ~0x1fffu;
}

// Asynchronous copies. One may land at any time before it is waited for. So here its place holds
// NaNs from its start, and its data only once its own thread has waited.

struct copy { void *to; const void *from; unsigned size, group; };
struct copies { unsigned long block; unsigned groups, first, end; copy queue[512]; };

inline copies &my_copies() {
    static copies all[1024];
    copies &mine = all[threadIdx.x];
    if (mine.block != fake::gpu.block_serial) mine.groups = mine.first = mine.end = 0;
    mine.block = fake::gpu.block_serial;
    return mine;
}

__attribute__((noinline)) inline void cp_async_cg_shared_global(
    unsigned to, const void *from, int bytes, int given) {
    copies &mine = my_copies();
    if (bytes != 16 || given > bytes || (size_t)from % 16 || mine.end - mine.first == 512) __trap();
    mine.queue[mine.end++ % 512] = {shared_chunk(to), from, (unsigned)given, mine.groups};
    __builtin_memset(shared_chunk(to), 0xff, 16);
}

inline void cp_async_commit_group() { my_copies().groups++; }

__attribute__((noinline)) inline void cp_async_wait_group(unsigned latest) {
    copies &mine = my_copies();
    for (; mine.first < mine.end; mine.first++) {
        const copy &oldest = mine.queue[mine.first % 512];
        if (oldest.group + latest >= mine.groups) break;
        __builtin_memset(oldest.to, 0, 16);
        __builtin_memcpy(oldest.to, oldest.from, oldest.size);
    }
}

// Tensor cores. A warp's lanes leave their parts on a table, meet, and take what they need.
// They use two tables in turn, since the first lane gets to the next instruction before the rest.

template <class Table> Table &next_table() {
    static Table tables[2];
    static unsigned uses;
    return tables[uses++ / 32 % 2];
}

struct lines { uint16_t at[32][8]; };

__attribute__((noinline)) inline uint4 load_matrices(unsigned address, bool transposed) {
    unsigned lane = fake::gpu.lane, words[4];
    lines &table = next_table<lines>();
    __builtin_memcpy(table.at[lane], shared_chunk(address), 16);
    __syncwarp();
    for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](int row, int column) -> unsigned {
            return transposed ? table.at[8 * matrix + column][row] : table.at[8 * matrix + row][column];
        };
        words[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
    return {words[0], words[1], words[2], words[3]};
}

#define LDMATRIX(name, transposed) \
    inline void name(unsigned &a, unsigned &b, unsigned &c, unsigned &d, unsigned address) { \
        uint4 found = load_matrices(address, transposed); \
        a = found.x, b = found.y, c = found.z, d = found.w; \
    }
LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

enum type { f16, bf16, tf32 };
struct operands { float a[16][16], b[8][16]; };

// A word holds two neighbours in the depth, or one tf32, of which the lower 13 bits are ignored.
inline void unpack(type of, unsigned word, float *line, int place) {
    if (of == tf32) line[place] = __uint_as_float(word & ~0x1fffu);
    for (int i = 0; of != tf32 && i < 2; i++) {
        uint16_t bits = word >> 16 * i;
        line[2 * place + i] = of == f16 ? float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
    }
}

// `words` are those of the right operand in each lane. The left one has twice as many.
__attribute__((noinline)) inline float4 multiply(type of, int words, uint4 a, uint2 b, float4 c) {
    unsigned group = fake::gpu.lane / 4, member = fake::gpu.lane % 4;
    operands &table = next_table<operands>();
    for (int i = 0; i < 2 * words; i++)
        unpack(of, (&a.x)[i], table.a[group + i % 2 * 8], member + i / 2 * 4);
    for (int i = 0; i < words; i++) unpack(of, (&b.x)[i], table.b[group], member + i * 4);
    __syncwarp();
    const float *upper = table.a[group], *lower = table.a[group + 8];
    const float *even = table.b[2 * member], *odd = table.b[2 * member + 1];
    float4 sums = {};
    for (int k = 0; k < words * (of == tf32 ? 4 : 8); k++) {
        sums.x += upper[k] * even[k], sums.y += upper[k] * odd[k];
        sums.z += lower[k] * even[k], sums.w += lower[k] * odd[k];
    }
    return {c.x + sums.x, c.y + sums.y, c.z + sums.z, c.w + sums.w};
}

#define RESULTS float &d0, float &d1, float &d2, float &d3
#define ADDENDS float c0, float c1, float c2, float c3
#define MULTIPLY(...) \
    float4 d = multiply(__VA_ARGS__, {c0, c1, c2, c3}); \
    d0 = d.x, d1 = d.y, d2 = d.z, d3 = d.w;
#define MMA(shape, of) \
    SINCE_SM_80 inline void mma_sync_aligned_##shape##_row_col_f32_##of##_##of##_f32( \
        RESULTS, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, ADDENDS) { \
        MULTIPLY(of, 2, {a0, a1, a2, a3}, {b0, b1}) \
    }
MMA(m16n8k16, f16) MMA(m16n8k16, bf16) MMA(m16n8k8, tf32)

inline void mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(
    RESULTS, unsigned a0, unsigned a1, unsigned b0, ADDENDS) {
    MULTIPLY(f16, 1, {a0, a1}, {b0})
}
}  // namespace ptx
