// Integer types and compile-time loops. No kernel includes an outside header, which keeps compiles short.
#pragma once

#include "tiles.cuh"

namespace spotweld::cuda {

using i8 = signed char;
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

/// The block's dynamic shared memory. The swizzle repeats every 1,024 bytes of the address.
template <class T>
T& shared_as() {
  extern __shared__ __align__(1024) u8 shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

/// Ends a wait that takes too long by writing to address 0, which fails the launch and every CUDA call after it. A
/// `trap` would do the same, but makes the compiler ignore the roles' register budgets.
template <class Done>
void poll(Done done) {
  constexpr u32 kTries = 1 << 24;
  for (u32 tries = 0; !done(); ++tries) {
    if (tries == kTries) asm volatile("st.global.u32 [%0], %1;" ::"l"(0ull), "r"(tries));
  }
}

/// Lets the next kernel start its own set-up, then waits for the previous kernel's results. Every thread calls this
/// before it touches global memory.
inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace spotweld::cuda
