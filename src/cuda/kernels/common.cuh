// Types, conversions and compile-time loops. No kernel includes an outside header, which keeps compiles short.
#pragma once

#include "geometry.cuh"

namespace spotweld::cuda {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = ~0u;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

/// An array's length, since it may not be 0.
constexpr int at_least_one(int count) { return count > 0 ? count : 1; }

/// Calls `body.operator()<I>()` for each I below N.
template <int N, int I = 0, class Body>
__forceinline__ void unrolled(Body&& body) {
  if constexpr (I < N) {
    body.template operator()<I>();
    unrolled<N, I + 1>(body);
  }
}

template <int I, class First, class... Rest>
struct Pick : Pick<I - 1, Rest...> {};
template <class First, class... Rest>
struct Pick<0, First, Rest...> {
  using Type = First;
};

template <class... Types>
struct List {
  static constexpr int kSize = sizeof...(Types);
  template <int I>
  using At = typename Pick<I, Types..., void>::Type;
};

struct BFloat16 {
  u16 bits;

  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static float unpack(u32 pair, int half) { return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000); }
  // The paired conversion is the fast one, and its upper half is already a float.
  static float round(float value) { return __uint_as_float(pack(0, value)); }
};

struct Float16 {
  u16 bits;

  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static float unpack(u32 pair, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * half)));
    return value;
  }
  static float round(float value) { return unpack(pack(value, 0), 0); }
};

/// A condition packed into one bit. The layout is planes of 64 channels, each with one word per row.
struct Bit {
  u8 eight;

  static i64 byte_offset(int row, int column, int rows) { return (i64(column / 64) * rows + row) * 8 + column % 64 / 8; }
};

template <class T>
constexpr bool kIsHalf = kSame<T, BFloat16> || kSame<T, Float16>;

template <class Real, class T>
Real widen(T value) {
  if constexpr (kIsHalf<T>) {
    return T::unpack(value.bits, 0);
  } else {
    return Real(value);
  }
}

template <class T, class Real>
T narrow(Real value) {
  if constexpr (kIsHalf<T>) {
    return {u16(T::pack(float(value), 0))};
  } else {
    return T(value);
  }
}

template <class T, class Real>
Real round_to(Real value) {
  if constexpr (kIsHalf<T>) {
    return T::round(float(value));
  } else {
    return Real(T(value));
  }
}

/// N elements that move in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];
};

template <class T, class Real, int N>
void load_vector(const T* from, Real (&values)[N]) {
  if constexpr (kIsHalf<T> && N > 1) {
    const auto pairs = *reinterpret_cast<const Vector<u32, N / 2>*>(from);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = T::unpack(pairs.values[i / 2], i % 2);
  } else {
    const auto vector = *reinterpret_cast<const Vector<T, N>*>(from);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = widen<Real>(vector.values[i]);
  }
}

template <class T, class Real, int N>
void store_vector(T* to, const Real (&values)[N]) {
  if constexpr (kIsHalf<T> && N > 1) {
    Vector<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs.values[i] = T::pack(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Vector<u32, N / 2>*>(to) = pairs;
  } else {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; ++i) vector.values[i] = narrow<T>(values[i]);
    *reinterpret_cast<Vector<T, N>*>(to) = vector;
  }
}

/// The block's dynamic shared memory. The swizzle repeats every 1,024 bytes of the address.
template <class T>
T& shared_as() {
  extern __shared__ __align__(1024) u8 shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

/// Lets the next kernel start its own set-up, then waits for the previous kernel's results. Every thread calls this
/// before it touches global memory.
inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace spotweld::cuda
