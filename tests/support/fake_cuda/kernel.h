// As much of CUDA C as TVM's kernels use, for g++. It includes no system header, for speed.
#include "abi.h"

using size_t = __SIZE_TYPE__;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __trap __builtin_trap

// Threads and kernels

namespace fake {
static device gpu;

template <size_t... I> struct indices {};
template <class... A, size_t... I>
void call(void (*function)(A...), unsigned long *arguments, indices<I...>) {
    function(*(A *)(arguments + I)...);
}
template <auto function, class... A> constexpr kernel describe(void (*)(A...), unsigned threads) {
    static_assert(((sizeof(A) <= sizeof(long)) && ...), "a parameter must fit a word");
    auto run = [](unsigned long *arguments) {
        call(function, arguments, indices<__integer_pack(sizeof...(A))...>{});
    };
    return {&gpu, run, threads, 49152, {sizeof(A)...}};
}

// Every block finds NaNs in shared memory. What an earlier run left could hide a missing barrier.
__attribute__((noinline)) inline void poison(void *memory, size_t size, unsigned long &serial) {
    if (serial != gpu.block_serial) __builtin_memset(memory, 0xff, size);
    serial = gpu.block_serial;
}
}  // namespace fake

#define EXPORT_KERNEL(name, threads) \
    __attribute__((visibility("default"))) kernel fake_kernel_##name = \
        fake::describe<name>(name, threads);
#define STATIC_SHARED(type, name, extents) \
    alignas(128) static type name extents; \
    static unsigned long name##_serial; \
    fake::poison((void *)&name, sizeof name, name##_serial)
#define DYNAMIC_SHARED(type, name) type *name = (type *)fake::gpu.dynamic_shared

#define threadIdx fake::gpu.thread
#define blockIdx fake::gpu.block
#define blockDim fake::gpu.block_size
#define gridDim fake::gpu.grid_size
constexpr int warpSize = 32;

inline void __syncthreads() { fake::gpu.sync_block(); }
inline int __syncthreads_or(int holds) {
    static int any;
    any |= holds;
    __syncthreads();
    int found = any;
    __syncthreads();
    any = 0;
    __syncthreads();
    return found;
}
inline void __syncwarp(unsigned = ~0u) { fake::gpu.exchange(0, 0); }
inline void __threadfence() {}
inline unsigned __activemask() { return ~0u; }

// Masks are ignored: whichever lanes wait at the same time exchange their values.
template <class T> T __shfl_sync(unsigned, T value, int from, int width = 32) {
    union { unsigned long bits; T value; } word = {};
    word.value = value;
    word.bits = fake::gpu.exchange(word.bits, (fake::gpu.lane & -width) | (from & (width - 1)));
    return word.value;
}
#define SHUFFLE(name, source) \
    template <class T> T name(unsigned mask, T value, int delta, int width = 32) { \
        int lane = fake::gpu.lane % width, from = source; \
        return __shfl_sync(mask, value, from >= 0 && from < width ? from : lane, width); \
    }
SHUFFLE(__shfl_down_sync, lane + delta)
SHUFFLE(__shfl_up_sync, lane - delta)
SHUFFLE(__shfl_xor_sync, lane ^ delta)

// Only one thread runs at a time.
template <class T, class U> T atomicAdd(T *address, U value) {
    T old = *address;
    *address += value;
    return old;
}
inline unsigned atomicInc(unsigned *address, unsigned most) {
    unsigned old = *address;
    *address = old >= most ? 0 : old + 1;
    return old;
}
template <class T> T __ldcg(const T *address) { return *address; }
template <class T> void __stcg(T *address, T value) { *address = value; }
template <class T> T __ldg(const T *address) { return *address; }

// Vectors

#define VECTORS(name, T) \
    struct name##1 { T x; }; \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct name##3 { T x, y, z; }; \
    struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##1 make_##name##1(T x) { return {x}; } \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, int8_t) VECTORS(uchar, uint8_t) VECTORS(short, short) VECTORS(ushort, uint16_t)
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float) VECTORS(double, double)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)

// Half precision. TVM's preamble adds half4, and max and min.

using half = _Float16;
using __half = half;
struct alignas(4) half2 { half x, y; };
using __half2 = half2;

inline half2 make_half2(half x, half y) { return {x, y}; }
inline half2 __halves2half2(half x, half y) { return {x, y}; }
inline half2 __float22half2_rn(float2 v) { return {half(v.x), half(v.y)}; }
inline float2 __half22float2(half2 v) { return {float(v.x), float(v.y)}; }
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline float __half2float(half x) { return x; }
inline half __ushort_as_half(uint16_t x) { return __builtin_bit_cast(half, x); }
inline uint16_t __half_as_ushort(half x) { return __builtin_bit_cast(uint16_t, x); }
inline bool __hgt(half a, half b) { return a > b; }
inline bool __hlt(half a, half b) { return a < b; }
inline half __habs(half x) { return __builtin_fabsf(x); }

// Mathematics

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

#define UNARY(name) \
    extern "C" float name##f(float); \
    extern "C" double name(double); \
    inline half h##name(half x) { return name##f(x); }
#define BINARY(name) \
    extern "C" float name##f(float, float); \
    extern "C" double name(double, double); \
    inline half h##name(half x, half y) { return name##f(x, y); }
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(fabs)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(fmax) BINARY(fmin) BINARY(copysign)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline half hrsqrt(half x) { return rsqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf

// As in CUDA, a number wins over a NaN.
template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class T> T abs(T x) { return x < 0 ? -x : x; }

#include "ptx.h"
