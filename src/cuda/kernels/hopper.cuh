// Named wrappers over Hopper's asynchronous machinery: barriers, rings, TMA and swizzled tiles.
#pragma once

#include "warp.cuh"

namespace spotweld::cuda {

constexpr int kWarpgroup = 128;

/// Makes this thread's writes to shared memory visible to TMA and the tensor cores.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
inline void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
inline void arrive_named(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

template <int kRegisters>
void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

class Barrier {
 public:
  void init(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)); }
  void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  /// Arrives, and also holds the phase open until TMA has delivered so many bytes.
  void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  /// Arrives once this thread's `copy_async` calls so far have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  void wait(u32 parity) {
    poll([&] { return try_wait(parity); });
  }

  [[nodiscard]] u32 address() const { return shared_address(this); }

 private:
  bool try_wait(u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return done != 0;
  }

  u64 state_;
};

/// Guards a ring of buffers. Both sides number its uses from 0.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  void init(int producers, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumer_warps);
    }
  }

  static u32 stage(u32 use) { return use % kStages; }
  /// Waits until the stage is free, and returns the barrier on which to announce its data.
  Barrier& acquire(u32 use) {
    empty[stage(use)].wait((use / kStages & 1) ^ 1);
    return full[stage(use)];
  }
  void wait(u32 use) { full[stage(use)].wait(use / kStages & 1); }
  /// Every consuming warp calls this.
  void release(u32 use) {
    if (lane_index() == 0) empty[stage(use)].arrive();
  }
};

/// Rows of 64 16-bit values under the 128-byte swizzle, which spreads a column over all banks.
template <int kRows>
struct alignas(1024) SwizzledTile {
  u8 bytes[kRows * 128];

  [[nodiscard]] u32 address(int row = 0) const { return shared_address(this) + row * 128; }
  /// Of one of a row's eight 16-byte pieces.
  [[nodiscard]] u32 address(int row, int piece) const { return address(row) + (piece ^ row % 8) * 16; }
};

/// What lies outside the tensor loads as zero, and is not stored.
struct alignas(64) TensorMap {
  u64 words[16];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  void load(u32 to, Barrier& barrier, int column, int row) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
        :
        : "r"(to), "l"(this), "r"(barrier.address()), "r"(column), "r"(row)
        : "memory");
  }

  void load(u32 to, Barrier& barrier, int column, int tap, int filter) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
        :
        : "r"(to), "l"(this), "r"(barrier.address()), "r"(column), "r"(tap), "r"(filter)
        : "memory");
  }

  /// Loads consecutive windows' pixels: from the window whose corner is `corner`, each at the same shift from its own.
  void load_im2col(u32 to, Barrier& barrier, int channel, Pixel corner, int shift_h, int shift_w) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
        :
        : "r"(to), "l"(this), "r"(barrier.address()), "r"(channel), "r"(corner.w), "r"(corner.h), "r"(corner.n),
          "h"(u16(shift_w)), "h"(u16(shift_h))
        : "memory");
  }

  /// The same in a row, and in a volume, whose corner is at `depth` in the volume `corner.n`.
  void load_im2col(u32 to, Barrier& barrier, int channel, Pixel corner, int shift_w) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5}], [%2], {%6};"
        :
        : "r"(to), "l"(this), "r"(barrier.address()), "r"(channel), "r"(corner.w), "r"(corner.n), "h"(u16(shift_w))
        : "memory");
  }
  void load_im2col(u32 to, Barrier& barrier, int channel, Pixel corner, int depth, Offset shift) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
        :
        : "r"(to), "l"(this), "r"(barrier.address()), "r"(channel), "r"(corner.w), "r"(corner.h), "r"(depth),
          "r"(corner.n), "h"(u16(shift.w)), "h"(u16(shift.h)), "h"(u16(shift.d))
        : "memory");
  }

  void store(u32 from, int column, int row) const {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 :
                 : "l"(this), "r"(from), "r"(column), "r"(row)
                 : "memory");
  }
};

/// Loads what one tap reads for the outputs from `first` on. `shift` is its distance from the window's corner.
template <StaticWindow kWindow>
void load_tap(const TensorMap& map, u32 to, Barrier& barrier, int channel, Pixel first, Offset shift,
              const auto& tiling) {
  constexpr Offset kCorner{kWindow.d.corner(), kWindow.h.corner(), kWindow.w.corner()};
  const Pixel corner{first.n, first.h * kWindow.h.stride + kCorner.h, first.w * kWindow.w.stride + kCorner.w};
  if constexpr (kWindow.rank == 1) {
    map.load_im2col(to, barrier, channel, corner, shift.w);
  } else if constexpr (kWindow.rank == 2) {
    map.load_im2col(to, barrier, channel, corner, shift.h, shift.w);
  } else {
    const auto [n, d] = tiling.depths.walked.divide(first.n);
    map.load_im2col(to, barrier, channel, {n, corner.h, corner.w}, d * kWindow.d.stride + kCorner.d, shift);
  }
}

inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
/// Waits until all but the last kPending groups of TMA stores have read their shared memory.
template <int kPending>
void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}
inline void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// For rows that TMA cannot address. Writes zeros unless `valid`.
template <int kBytes>
void copy_async(u32 to, const void* from, bool valid) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(valid ? 8 : 0) : "memory");
  }
}

inline void store_transposed(u32 to, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

inline void clear_shared(u32 piece) { asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" ::"r"(piece) : "memory"); }

}  // namespace spotweld::cuda
