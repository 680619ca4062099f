// The instructions that our CUDA kernels need beyond plain C. Every kernel's source begins with this.
// NVIDIA's PTX ISA manual defines each.

namespace trimfleet {

// Narrow floats are stored as their bits.

__device__ __forceinline__ float from_float16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

__device__ __forceinline__ unsigned short to_float16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

__device__ __forceinline__ float from_bfloat16(unsigned short bits) {
    return __uint_as_float((unsigned)bits << 16);
}

__device__ __forceinline__ unsigned short to_bfloat16(float x) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// Two narrow floats as one word of shared memory.
__device__ __forceinline__ float word_of(unsigned short first, unsigned short second) {
    return __uint_as_float(first | (unsigned)second << 16);
}

// Copies to shared memory. They are committed in groups, and a thread waits for its own groups.

// Of the word that lies `further` on. The empty `asm` keeps the compiler from folding that constant
// into the place's own sum, so that it becomes the instruction's offset and costs nothing.
__device__ __forceinline__ unsigned shared_address(const void *place, int further) {
    unsigned address = (unsigned)__cvta_generic_to_shared(place);
    asm("" : "+r"(address));
    return address + 4 * further;
}

// Copies 16 bytes. Unless the source `exists`, it writes zeros and reads nothing.
// Before sm_80 it does so at once.
__device__ __forceinline__ void start_copy(float *to, int further, const void *from, bool exists) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to, further)), "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
#else
    *(uint4 *)(to + further) = exists ? *(const uint4 *)from : make_uint4(0, 0, 0, 0);
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

// Waits for all groups but the latest few.
template <int Latest> __device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" : : "n"(Latest) : "memory");
#endif
}

// Tensor cores. A warp holds an operand's fragment of 16 lines by 32 bytes as four words in each
// thread, and a fragment of 16 by 16 sums as eight floats. All its threads must make each call.

// Each thread names one chunk of 16 bytes.
__device__ __forceinline__ void load_fragment(unsigned *to, const float *chunk, int further) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(chunk, further))
                 : "memory");
}

__device__ __forceinline__ void load_transposed_fragment(unsigned *to, const float *chunk, int further) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(chunk, further))
                 : "memory");
}

// Tensor cores would cut the lower bits off, which shrinks every layer's result a little.
__device__ __forceinline__ void round_to_tf32(unsigned *fragment) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(fragment[i]) : "f"(__uint_as_float(fragment[i])));
}

// Each of these adds the product of two fragments to `sums`, eight columns at a time.

__device__ __forceinline__ void multiply_float16(float *sums, const unsigned *a, const unsigned *b) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float *c = sums + 4 * side;
#if __CUDA_ARCH__ >= 800
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                       "r"(b[2 * side]), "r"(b[2 * side + 1]));
#else
#pragma unroll
        for (int step = 0; step < 2; step++)
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                         : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                         : "r"(a[2 * step]), "r"(a[2 * step + 1]), "r"(b[2 * side + step]));
#endif
    }
}

__device__ __forceinline__ void multiply_bfloat16(float *sums, const unsigned *a, const unsigned *b) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float *c = sums + 4 * side;
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                       "r"(b[2 * side]), "r"(b[2 * side + 1]));
    }
}

__device__ __forceinline__ void multiply_tf32(float *sums, const unsigned *a, const unsigned *b) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float *c = sums + 4 * side;
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                       "r"(b[2 * side]), "r"(b[2 * side + 1]));
    }
}

// Split-K across blocks. The memory is the kernel's own, and zero when that is loaded. So a kernel
// allocates nothing, and two launches of it must not overlap.

template <int Chunks> __device__ float4 partial_sums[Chunks];
template <int Tiles> __device__ unsigned arrivals[Tiles];

// These go past the first-level cache, which other multiprocessors cannot see.
template <int Chunks> __device__ __forceinline__ void put_partial(int chunk, const float *sums) {
    __stcg(&partial_sums<Chunks>[chunk], make_float4(sums[0], sums[1], sums[2], sums[3]));
}

template <int Chunks> __device__ __forceinline__ void add_partial(int chunk, float *sums) {
    float4 found = __ldcg(&partial_sums<Chunks>[chunk]);
    sums[0] += found.x, sums[1] += found.y, sums[2] += found.z, sums[3] += found.w;
}

// Whether this is the last of a tile's blocks to get here. If so it sees what the others have put.
// The count then goes back to zero. No block waits for another.
template <int Tiles> __device__ __forceinline__ int arrives_last(int tile, unsigned blocks) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(&arrivals<Tiles>[tile], blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(is_last);
}

}  // namespace trimfleet
