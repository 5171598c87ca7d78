// The Hopper convolution's epilogue. The accumulator's rows are channels, so a thread has just two of them: their
// scales and their running reductions cost a few registers and no shuffles. Whole tensors pass through shared memory
// in *chunks* of 64 pixels by 64 channels, and ldmatrix and stmatrix transpose them on the way.
#pragma once

#include "hopper.cuh"
#include "program.cuh"
#include "reduction.cuh"

namespace spotweld::cuda {

/// The output rows of a chunk's pixels `2 * lane` and the next; -1 where there is none.
struct ChunkRows {
  int first;  // Of the chunk, in the order of computing.
  int rows[2];

  /// Of pixel `2 * owner + e`.
  [[nodiscard]] int of(int owner, int e) const { return __shfl_sync(kAllLanes, rows[e], owner); }
};

/// Swaps the two forms of a warp's 16 x 64 bits. In memory's, a lane has 16 channels of each of its two pixels. In
/// the accumulator's, bit `16 e + 8 h + j` belongs to `d[4 j + 2 h + e]`.
inline u32 transpose_bits(u32 bits) {
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    const u32 low = level == 0 ? 0x55555555 : level == 1 ? 0x33333333 : 0x0f0f0f0f;
    const u32 other = __shfl_xor_sync(kAllLanes, bits, 4 << level);
    const bool is_upper = (lane_index() & 4 << level) != 0;
    const u32 kept = is_upper ? ~low : low;
    bits = (bits & kept) | (__funnelshift_l(other, other, is_upper ? 32 - (1 << level) : 1 << level) & ~kept);
  }
  return bits;
}

/// Which of a List's Ports pass through shared memory, and where.
template <class Ports>
struct Staged;

template <class... Ports>
struct Staged<List<Ports...>> {
  template <class Port>
  static constexpr bool kIsTile = !Port::kIsBit && (Port::kRoute == Route::kTile || Port::kRoute == Route::kVector);

  static constexpr int count_before(int end, auto... flags) {
    int index = 0;
    int count = 0;
    ((count += index++ < end && flags), ...);
    return count;
  }
  template <int I>
  static constexpr int kTileIndex = count_before(I, kIsTile<Ports>...);
  template <int I>
  static constexpr int kMaskIndex = count_before(I, Ports::kIsBit...);
  template <int I>
  static constexpr int kMapIndex = count_before(I, (Ports::kRoute == Route::kTile)...);
  static constexpr int kTiles = kTileIndex<sizeof...(Ports)>;
  static constexpr int kMasks = kMaskIndex<sizeof...(Ports)>;
  static constexpr int kMaps = kMapIndex<sizeof...(Ports)>;
  static constexpr bool kAny = kTiles + kMasks > 0;
};

/// `kSlots` chunks of the inputs are loaded ahead for each of the two warpgroups.
template <class Program, int kSlots>
struct Epilogue {
  using Loads = typename Program::Loads;
  using Stores = typename Program::Stores;
  using In = Staged<Loads>;
  using Out = Staged<Stores>;
  using Mask = u16[kBox][4];
  static_assert(kSame<typename Program::Real, float>);

  struct Arguments {
    TensorMap loads[at_least_one(In::kMaps)];
    TensorMap stores[at_least_one(Out::kMaps)];
    Program program;
  };

  /// The tiles lie apart, since they need more alignment.
  static constexpr int kTilesPerGroup = kSlots * In::kTiles + 2 * Out::kTiles;
  struct alignas(16) Shared {
    Mask masks[at_least_one(kSlots * In::kMasks + 2 * Out::kMasks)];
    Ring<kSlots> ring;

    // One arrival for TMA's bytes, and one for each lane's own copies.
    void init() { ring.init(1 + 32, kWarpgroup / 32); }
  };

  /// What a warpgroup and the warp that loads for it share.
  struct Context {
    const Arguments& args;
    Shared& shared;
    SwizzledTile<kBox>* tiles;
    int channel;  // The first of the warpgroup's 64.
    u32 chunks = 0;

    template <int I>
    auto& tile_in() const {
      return tiles[chunks % kSlots * In::kTiles + In::template kTileIndex<I>];
    }
    template <int I>
    Mask& mask_in() const {
      return shared.masks[chunks % kSlots * In::kMasks + In::template kMaskIndex<I>];
    }
    template <int I>
    auto& tile_out() const {
      return tiles[kSlots * In::kTiles + chunks % 2 * Out::kTiles + Out::template kTileIndex<I>];
    }
    template <int I>
    Mask& mask_out() const {
      return shared.masks[kSlots * In::kMasks + chunks % 2 * Out::kMasks + Out::template kMaskIndex<I>];
    }
  };

  /// One warp, which runs ahead of its warpgroup.
  struct Loader : Context {
    __forceinline__ void load(const ChunkRows& chunk) {
      const Program& program = this->args.program;
      const int channel = this->channel;
      const int lane = lane_index();
      Barrier& full = this->shared.ring.acquire(this->chunks);
      if (lane == 0) full.expect(In::kMaps * kBoxBytes);
      unrolled<Loads::kSize>([&]<int I>() {
        using Load = typename Loads::template At<I>;
        if constexpr (Load::kIsBit) {
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            const bool valid = chunk.rows[e] >= 0 && channel < program.columns;
            const i64 offset = valid ? Bit::byte_offset(chunk.rows[e], channel, program.rows) : 0;
            copy_async<8>(shared_address(this->template mask_in<I>()[2 * lane + e]),
                          load_pointer<I>(program) + offset, valid);
          }
        } else if constexpr (Load::kRoute == Route::kTile) {
          const TensorMap& map = this->args.loads[In::template kMapIndex<I>];
          if (lane == 0) map.load(this->template tile_in<I>().address(), full, channel, chunk.first);
        } else if constexpr (Load::kRoute == Route::kVector) {
          gather<I>(chunk);
        }
      });
      full.arrive_after_copies();
      ++this->chunks;
    }

    /// Each lane finds two rows; eight lanes then copy each.
    template <int I>
    __forceinline__ void gather(const ChunkRows& chunk) const {
      const Program& program = this->args.program;
      const int piece = lane_index() % 8;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const Location at = program.template locate<I>(max(chunk.rows[e], 0), this->channel);
        const int mine = chunk.rows[e] >= 0 && at.hit ? int(at.offset / 8) : -1;
#pragma unroll 4
        for (int owner = lane_index() / 8; owner < 32; owner += 4) {
          const int start = __shfl_sync(kAllLanes, mine, owner);
          const bool valid = start >= 0 && this->channel + piece * 8 < program.columns;
          copy_async<16>(this->template tile_in<I>().address(2 * owner + e, piece),
                         load_pointer<I>(program) + i64(valid ? start + piece : 0) * 8, valid);
        }
      }
    }
  };

  /// One thread of a warpgroup.
  class Finisher : Context {
   public:
    Finisher(const Context& context, int barrier_id) : Context(context), barrier_id_(barrier_id) {
      unrolled<Loads::kSize>([&]<int I>() {
        if constexpr (Loads::template At<I>::kIsColumn) {
#pragma unroll
          for (int h = 0; h < 2; ++h) columns_[I][h] = load_element<I>(program(), 0, clamped_channel(h));
        }
      });
    }

    /// Runs the program on this thread's 32 values of a chunk.
    __forceinline__ void finish(const float* d, const ChunkRows& chunk) {
      u32 bits_in[at_least_one(Loads::kSize)];
      u32 bits_out[at_least_one(Stores::kSize)] = {};
      const u32 present = kReductions > 0 ? present_pixels(chunk) : 0;
      if constexpr (In::kAny) this->shared.ring.wait(this->chunks);
      unrolled<Loads::kSize>([&]<int I>() {
        if constexpr (Loads::template At<I>::kIsBit) {
          const Mask& mask = this->template mask_in<I>();
          bits_in[I] = transpose_bits(mask[2 * lane_index()][warp()] | mask[2 * lane_index() + 1][warp()] << 16);
        }
      });

#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        float in[8][kInputs<Program>];
        float out[8][kOutputs<Program>];
        unrolled<Loads::kSize>([&]<int I>() { read<I>(in, quarter, bits_in[I], chunk); });
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          in[i][0] = d[8 * quarter + i];
          program().run(in[i], out[i]);
        }
        unrolled<kReductions>([&]<int I>() { reduce<I>(out, present >> 8 * quarter); });
        unrolled<Stores::kSize>([&]<int I>() { write<I>(out, quarter, bits_out[I], chunk); });
      }

      if constexpr (In::kAny) {
        __syncwarp();
        this->shared.ring.release(this->chunks);
      }
      if constexpr (Out::kAny) flush(bits_out, chunk);
      ++this->chunks;
    }

    /// Writes the warpgroup's part of each reduction.
    void close(int part, int parts) {
      unrolled<kReductions>([&]<int I>() {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          auto result = get<I>(results_)[h].result();
          merge_lanes(result, 2);
          if (lane_index() % 4 == 0 && own_channel(h) < program().columns) {
            store_part(result, partials_pointer<I>(program()), own_channel(h), part, parts);
          }
        }
      });
      if (Out::kMaps > 0 && is_leader()) await_stores();
    }

   private:
    static constexpr int kReductions = Program::Reductions::kSize;

    /// The i-th of a thread's eight values among 16 pixels.
    struct Element {
      Element(int quarter, int i) : j(2 * quarter + i / 4), h(i / 2 % 2), e(i % 2) {}
      [[nodiscard]] u32 bit() const { return 1u << (16 * e + 8 * h + j); }
      [[nodiscard]] int row(const ChunkRows& chunk) const { return chunk.of(4 * j + lane_index() % 4, e); }

      int j;
      int h;
      int e;
    };

    const Program& program() const { return this->args.program; }
    static int warp() { return threadIdx.x / 32 % 4; }
    static bool is_leader() { return threadIdx.x % kWarpgroup == 0; }
    int own_channel(int h) const { return this->channel + 16 * warp() + 8 * h + lane_index() / 4; }
    int clamped_channel(int h) const { return min(own_channel(h), program().columns - 1); }
    static u32 matrix_row(const SwizzledTile<kBox>& tile, int quarter) {
      const int lane = lane_index();
      return tile.address(lane / 16 * 8 + lane % 8, 2 * warp() + lane / 8 % 2) + quarter * 16 * 128;
    }

    template <int I>
    __forceinline__ void read(float (&in)[8][kInputs<Program>], int quarter, u32 bits, const ChunkRows& chunk) const {
      using Load = typename Loads::template At<I>;
      u32 pairs[4];
      if constexpr (In::template kIsTile<Load>) load_transposed(matrix_row(this->template tile_in<I>(), quarter), pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Element at(quarter, i);
        float& value = in[i][Program::kCoreResults + I];
        if constexpr (Load::kIsBit) {
          value = bits & at.bit() ? 1 : 0;
        } else if constexpr (Load::kIsColumn) {
          value = columns_[I][at.h];
        } else if constexpr (In::template kIsTile<Load>) {
          value = Load::Type::unpack(pairs[i / 2], at.e);
        } else {
          value = load_element<I>(program(), max(at.row(chunk), 0), clamped_channel(at.h));
        }
      }
    }

    template <int I>
    __forceinline__ void write(const float (&out)[8][kOutputs<Program>], int quarter, u32& bits,
                               const ChunkRows& chunk) const {
      using Store = typename Stores::template At<I>;
      if constexpr (Out::template kIsTile<Store>) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = Store::Type::pack(out[2 * i][I], out[2 * i + 1][I]);
        store_transposed(matrix_row(this->template tile_out<I>(), quarter), pairs);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const Element at(quarter, i);
          if constexpr (Store::kIsBit) {
            if (out[i][I] != 0) bits |= at.bit();
          } else if (const int row = at.row(chunk); row >= 0 && own_channel(at.h) < program().columns) {
            store_pointer<I>(program())[i64(row) * program().columns + own_channel(at.h)] =
                narrow<typename Store::Type>(out[i][I]);
          }
        }
      }
    }

    /// Bit `4 j + e` says whether this thread's pixel (j, e) exists.
    static u32 present_pixels(const ChunkRows& chunk) {
      const auto mine = [&](int e) { return __ballot_sync(kAllLanes, chunk.rows[e] >= 0) >> lane_index() % 4 & 0x11111111; };
      return mine(0) | mine(1) << 1;
    }

    template <int I>
    __forceinline__ void reduce(const float (&out)[8][kOutputs<Program>], u32 present) {
      constexpr int kOutput = Stores::kSize + I;
      const bool valid[] = {(present & 1) != 0, (present & 2) != 0, (present & 16) != 0, (present & 32) != 0};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float values[] = {out[2 * h][kOutput], out[2 * h + 1][kOutput], out[2 * h + 4][kOutput], out[2 * h + 5][kOutput]};
        get<I>(results_)[h].add(values, valid, __popc(present & 0x33));
      }
    }

    /// Sends the staged chunk out. Behind the barrier, the other of the two buffers is free too.
    __forceinline__ void flush(const u32 (&bits)[at_least_one(Stores::kSize)], const ChunkRows& chunk) const {
      const int lane = lane_index();
      unrolled<Stores::kSize>([&]<int I>() {
        if constexpr (Stores::template At<I>::kIsBit) {
          const u32 by_pixel = transpose_bits(bits[I]);
#pragma unroll
          for (int e = 0; e < 2; ++e) this->template mask_out<I>()[2 * lane + e][warp()] = u16(by_pixel >> 16 * e);
        }
      });
      if constexpr (Out::kMaps > 0) {
        fence_async_proxy();
        if (is_leader()) await_stores_read<0>();
      }
      sync_named(barrier_id_, kWarpgroup);

      unrolled<Stores::kSize>([&]<int I>() {
        using Store = typename Stores::template At<I>;
        if constexpr (Store::kIsBit) {
          const int e = warp() % 2;  // The last two warps; the first has the leader's work.
          const int row = e == 0 ? chunk.rows[0] : chunk.rows[1];
          if (warp() < 2 || row < 0 || this->channel >= program().columns) return;
          *reinterpret_cast<u64*>(store_pointer<I>(program()) + Bit::byte_offset(row, this->channel, program().rows)) =
              *reinterpret_cast<const u64*>(this->template mask_out<I>()[2 * lane + e]);
        } else if constexpr (Store::kRoute == Route::kTile) {
          const TensorMap& map = this->args.stores[Out::template kMapIndex<I>];
          if (is_leader()) map.store(this->template tile_out<I>().address(), this->channel, chunk.first);
        } else if constexpr (Store::kRoute == Route::kVector) {
          scatter<I>(chunk);
        }
      });
      if (Out::kMaps > 0 && is_leader()) commit_stores();
    }

    template <int I>
    __forceinline__ void scatter(const ChunkRows& chunk) const {
      const int piece = lane_index() % 8;
      const int column = this->channel + piece * 8;
      Vector<u32, 4> pieces[4];
      const auto owner = [](int i) { return 8 * warp() + i / 2 * 4 + lane_index() / 8; };
#pragma unroll
      for (int i = 0; i < 4; ++i) pieces[i] = load_shared(this->template tile_out<I>().address(2 * owner(i) + i % 2, piece));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = chunk.of(owner(i), i % 2);
        if (row < 0 || column >= program().columns) continue;
        *reinterpret_cast<Vector<u32, 4>*>(store_pointer<I>(program()) + i64(row) * program().columns + column) = pieces[i];
      }
    }

    int barrier_id_;
    float columns_[at_least_one(Loads::kSize)][2];
    Results<typename Program::Reductions, 2> results_;
  };
};

}  // namespace spotweld::cuda
