// A depthwise convolution, its transpose or its weight gradient, by FMA. A thread keeps a few channels of a strip of
// pixels and walks down the images, so each line that it loads serves all the filter's rows. The next line is in flight
// meanwhile, and threads meet only at the start and the end.
#pragma once

#include "stencil.cuh"
#include "strip.cuh"

namespace spotweld::cuda {

/// The window slides over `source`. With the weights `w`, its sums go to `epilogue`. With `held`, which lies like the
/// output, each tap's products with that add up to `parts` of the weight gradient.
template <class Arguments, StaticWindow kWindow, Group kGroup, DepthwiseTile kTile>
class Depthwise {
  static constexpr Stencil kStencil{kWindow, kTile, kGroup};
  static constexpr bool kConvolves = requires { &Arguments::w; };
  static constexpr bool kHolds = requires { &Arguments::held; };
  static constexpr int kWidth = kTile.channels;
  static constexpr int kPixels = kTile.pixels;
  static constexpr int kColumns = kStencil.columns();
  static constexpr int kSpacing = kStencil.spacing();
  static constexpr int kLines = kStencil.lines();
  static constexpr int kRing = kStencil.ring();
  static constexpr int kRowsOut = kStencil.rows_out();
  static constexpr int kTaps = kStencil.taps();
  static constexpr int kPositions = kStencil.rounds * kTaps;  // An output channel's weights.
  /// A weight gradient has blocks for each round instead.
  static constexpr int kRounds = kConvolves ? kStencil.rounds : 1;
  static_assert(kPixels % kWindow.w.divisor == 0 && (kWidth == 1 || kGroup.inputs * kGroup.outputs == 1));
  static_assert(!kTile.resident || kRounds == 1);

  using Row = float[kPixels][kWidth];
  struct alignas(16) Weights {
    float values[kStencil.weight_pitch(kWidth) / kWidth][kWidth];
  };

 public:
  using Shared = float[kDepthwiseExchange][kDepthwiseThreads];

  __forceinline__ explicit Depthwise(const Arguments& args) : args_(args), walks_(args.walks) {
    const auto [line, column_block] = walks_.column_blocks.divide(blockIdx.x);
    const auto [down, across] = walks_.threads_across.divide(threadIdx.x);
    row_block_ = line / (kStencil.rounds / kRounds);
    first_round_ = line % (kStencil.rounds / kRounds);
    first_column_ = column_block * walks_.threads_across.value * kWidth;
    block_columns_ = min(walks_.threads_across.value * kWidth, walks_.channels - first_column_);
    across_ = min(across, block_columns_ / kWidth - 1);
    column_ = first_column_ + across_ * kWidth;
    const bool is_active = down < walks_.threads_down && across == across_;
    first_walk_ = is_active ? row_block_ * walks_.threads_down + down : walks_.count;
  }

  __forceinline__ void run() const {
    await_previous_kernel();
    auto convolver = make_sums();
    auto correlator = make_gradient();
    const typename Lines::Columns columns(args_.source, kNoSweep, column_);
#pragma unroll 1
    for (int walk = first_walk_; walk < walks_.count; walk += walks_.row_blocks * walks_.threads_down) {
      const Walk place(walks_, walks_.reversed ? walks_.count - 1 - walk : walk);
      if (kSpacing == 1 || place.left < walks_.output.width) go_down(place, columns, convolver, correlator);
    }
    convolver.write_parts();
    correlator.write_parts();
  }

 private:
  using Lines = Strip<decltype(Arguments::source), kWidth, kColumns, kSpacing>;

  /// The first pixel of a row in memory. One that is not real stands on some other, so that its loads need no branch.
  struct Start {
    int pixel;
    bool is_real;
  };

  struct Walk {
    __forceinline__ Walk(const Walks& walks, int index) {
      const auto [range, strip] = walks.strips.divide(index);
      left = strip / kSpacing * kSpacing * kPixels + strip % kSpacing;
      source_left = left * kWindow.w.stride / kWindow.w.divisor + kWindow.w.corner();
      begin = range * walks.range;
      end = min(begin + walks.range, walks.output.rows);
      constexpr Taps kH = kStencil.h;
      const int last = ((end - 1) * kH.stride + max(0, (kH.size - 1) * kH.dilation) + kH.offset) / kH.divisor;
      first_line = max(0, min(begin * kH.stride / kH.divisor + kH.corner(), walks.input.rows - 1));
      last_line = max(0, min(last, walks.input.rows - 1));
#pragma unroll
      for (int j = 0; j < kPixels; ++j) inside[j] = kTile.whole || j == 0 || left + j * kSpacing < walks.output.width;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        source_inside[j] = (kTile.whole && !kStencil.is_halo(j)) || u32(source_left + j * kSpacing) < walks.input.width;
      }
    }

    int left;
    int source_left;
    int begin;
    int end;
    int first_line;
    int last_line;
    bool inside[kPixels];
    bool source_inside[kColumns];
  };

  [[nodiscard]] __forceinline__ Start output_row(const Walk& walk, int step, int row) const {
    const Stack& stack = walks_.output;
    const int wanted = step * kRowsOut + kStencil.first_row() + row;
    const int at = max(walk.begin, min(wanted, walk.end - 1));
    const auto [n, h] = stack.period.divide(at);
    return {(n * stack.height + min(h, stack.height - 1)) * stack.width, at == wanted && h < stack.height};
  }

  [[nodiscard]] __forceinline__ Start source_line(const Walk& walk, int step, int round, int line) const {
    const Stack& stack = walks_.input;
    const int wanted = step * kLines + kStencil.first_line() + line;
    const int at = max(walk.first_line, min(wanted, walk.last_line));
    auto [n, h] = stack.period.divide(at);
    bool is_real = at == wanted;
    constexpr int kRoundsDown = kWindow.h.size / kStencil.h.size;
    if constexpr (!kTile.slides) {
      constexpr Taps kH = kWindow.h;
      const int reached = h * kH.stride + round % kRoundsDown * kH.dilation + kH.offset;
      is_real &= reached >= 0 && reached % kH.divisor == 0;
      h = max(reached, 0) / kH.divisor;
    }
    if constexpr (kWindow.rank == 3) {
      n = args_.depths.source_slice(n, kWindow.d, round / kRoundsDown % kWindow.d.size);
      is_real &= n >= 0;
      n = max(n, 0);
    }
    return {(n * stack.height + min(h, stack.height - 1)) * stack.width, is_real && h < stack.height};
  }

  /// Where the filter has one of an output channel's weights.
  [[nodiscard]] __forceinline__ static i64 filter_index(int channel, int position) {
    constexpr int kAll = kWindow.taps();
    const int input = position / kAll;
    const int tap = position % kAll;
    if constexpr (kGroup.inputs * kGroup.outputs == 1) return i64(channel) * kAll + position;
    if constexpr (!kWindow.transposed) return (i64(channel) * kAll + tap) * kGroup.inputs + input;
    return ((i64(channel / kGroup.outputs) * kGroup.inputs + input) * kAll + tap) * kGroup.outputs +
           channel % kGroup.outputs;
  }

  template <class Convolver, class Correlator>
  __forceinline__ void go_down(const Walk& walk, const typename Lines::Columns& columns, Convolver& convolver,
                               Correlator& correlator) const {
    Lines lines[kLines];
    bool is_real[kLines];
    const auto channel = [&](int round) {
      return column_ / kGroup.outputs * kGroup.inputs + round / (kStencil.rounds / kGroup.inputs);
    };
    const auto fetch = [&](int step, int round, int line) {
      const Start start = source_line(walk, step, round, line);
      lines[line].fetch(args_.source, start.pixel, walk.source_left, channel(round), walk.source_inside);
      is_real[line] = start.is_real;
    };

    // The first step whose ring reaches the range.
    constexpr int kLead = kRing - 1 + kStencil.first_row();
    int step = walk.begin / kRowsOut - (kLead < 0 ? kLead - kRowsOut + 1 : kLead) / kRowsOut;
    unrolled<kLines>([&]<int kLine>() { fetch(step, first_round_, kLine); });
    convolver.start(walk, step);
    correlator.start(walk, step);
#pragma unroll 1
    for (; step * kRowsOut + kStencil.first_row() < walk.end; ++step) {
      correlator.advance(walk, step);
#pragma unroll 1
      for (int round = 0; round < kRounds; ++round) {
        unrolled<kLines>([&]<int kLine>() {
          float x[kColumns][kWidth];
          lines[kLine].evaluate(args_.source, columns, column_, walk.source_inside, x);
          // Or the compiler would put that off, and copy the next line's registers while they are in flight.
#pragma unroll
          for (int i = 0; i < kColumns * kWidth; ++i) asm volatile("" : "+f"(x[i / kWidth][i % kWidth]));
          const bool counts = is_real[kLine];
          const bool is_last = round == kRounds - 1;
          fetch(step + is_last, is_last ? first_round_ : round + 1, kLine);
          if (!counts) return convolver.template skip<kLine>();
          convolver.template add<kLine>(x, round);
          correlator.template add<kLine>(x);
        });
      }
      convolver.advance(walk, step);
    }
  }

  /// Calls `visit(tap, row, pixel, column)` for each product that a line takes part in.
  template <int kLine, class Visit>
  __forceinline__ static void for_each_product(Visit visit) {
    constexpr Stencil kOwn = kStencil;
#pragma unroll
    for (int row = 0; row < kRing; ++row) {
#pragma unroll
      for (int r = 0; r < kOwn.h.size; ++r) {
        if (kOwn.line(row, r) != kLine) continue;
#pragma unroll
        for (int i = 0; i < kOwn.w.size * kPixels; ++i) {
          const int column = kOwn.column(i % kPixels, i / kPixels);
          if (column >= 0) visit(r * kOwn.w.size + i / kPixels, row, i % kPixels, column);
        }
      }
    }
  }

  /// Moves a ring's rows up by a step, and makes those that come in zero.
  __forceinline__ static void shift(Row (&ring)[kRing], int by = kRowsOut) {
#pragma unroll
    for (int row = 0; row < kRing; ++row) {
#pragma unroll
      for (int i = 0; i < kPixels * kWidth; ++i)
        ring[row][i / kWidth][i % kWidth] = row + by < kRing ? ring[row + by][i / kWidth][i % kWidth] : 0;
    }
  }

  [[nodiscard]] __forceinline__ Sharing sharing() const {
    return {walks_.threads_across.value, walks_.threads_down, first_column_, block_columns_};
  }

  struct Idle {
    explicit Idle(const Depthwise&) {}
    void start(const Walk&, int) {}
    template <int kLine>
    void add(const auto&...) {}
    template <int kLine>
    void skip() {}
    void advance(const Walk&, int) {}
    void write_parts() {}
  };

  /// Its ring has the sums of unfinished rows.
  template <class Program>
  class Sums {
   public:
    __forceinline__ explicit Sums(const Depthwise& kernel)
        : kernel_(kernel), program_(kernel.args_.epilogue), columns_(program_, kNoSweep, kernel.column_) {
      // Through shared memory, since a filter has its channels far apart.
      Weights* all = &shared_as<Weights>();
#pragma unroll 8
      for (int i = threadIdx.x; i < kernel.block_columns_ * kPositions; i += kDepthwiseThreads) {
        const int channel = i / kPositions;
        all[channel / kWidth].values[i % kPositions][channel % kWidth] =
            widen<float>(kernel.args_.w[filter_index(kernel.first_column_ + channel, i % kPositions)]);
      }
      __syncthreads();
      shared_ = all + kernel.across_;
      if constexpr (kTile.resident) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) load_vector(shared_->values[tap], resident_[tap]);
      }
    }

    __forceinline__ void start(const Walk& walk, int step) {
      shift(ring_, kRing);
      unrolled<kRowsOut>([&]<int kRow>() { fetch(walk, step, kRow); });
    }

    template <int kLine>
    __forceinline__ void add(const float (&x)[kColumns][kWidth], int round) {
      // Or the compiler would keep all weights in registers after all.
      if constexpr (!kTile.resident) asm volatile("" ::: "memory");
      for_each_product<kLine>([&](int tap, int row, int pixel, int column) {
        float loaded[kWidth];
        if constexpr (!kTile.resident) load_vector(shared_->values[round * kTaps + tap], loaded);
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          ring_[row][pixel][i] += (kTile.resident ? resident_[tap][i] : loaded[i]) * x[column][i];
      });
    }

    /// A step's first FMAs move the ring's rows for free. Plain copies here would be made on both paths.
    template <int kLine>
    __forceinline__ void skip() {
      if constexpr (kLine == 0 && kRounds == 1) {
#pragma unroll
        for (int i = 0; i < kRing * kPixels * kWidth; ++i)
          ring_[i / kWidth / kPixels][i / kWidth % kPixels][i % kWidth] += 0.0f;
      }
    }

    __forceinline__ void advance(const Walk& walk, int step) {
      unrolled<kRowsOut>([&]<int kRow>() {
        if (is_real_[kRow])
          strips_[kRow].finish(program_, columns_, kernel_.column_, walk.inside, ring_[kRow], results_);
        fetch(walk, step + 1, kRow);
      });
      shift(ring_);
    }

    __forceinline__ void write_parts() {
      store_parts<kDepthwiseThreads>(program_, results_, kernel_.sharing(), kernel_.row_block_,
                                     kernel_.walks_.row_blocks);
    }

   private:
    using Output = Strip<Program, kWidth, kPixels, kSpacing>;

    __forceinline__ void fetch(const Walk& walk, int step, int row) {
      const Start start = kernel_.output_row(walk, step, row);
      strips_[row].fetch(program_, start.pixel, walk.left, kernel_.column_, walk.inside);
      is_real_[row] = start.is_real;
    }

    const Depthwise& kernel_;
    const Program& program_;
    const typename Output::Columns columns_;
    const Weights* shared_;
    float resident_[kTaps][kWidth];
    Row ring_[kRing];
    Output strips_[kRowsOut];
    bool is_real_[kRowsOut];
    Results<typename Program::Reductions, kWidth> results_;
  };

  /// Its ring has the rows of `held` that the lines meet.
  template <class Program>
  class Gradient {
   public:
    __forceinline__ explicit Gradient(const Depthwise& kernel)
        : kernel_(kernel), program_(kernel.args_.held), columns_(program_, kNoSweep, kernel.column_) {}

    __forceinline__ void start(const Walk& walk, int step) {
      shift(ring_, kRing);
      unrolled<kRowsOut>([&]<int kRow>() { fetch(walk, step, kRow); });
    }

    __forceinline__ void advance(const Walk& walk, int step) {
      shift(ring_);
      unrolled<kRowsOut>([&]<int kRow>() {
        if (is_real_[kRow])
          strips_[kRow].evaluate(program_, columns_, kernel_.column_, walk.inside, ring_[kRing - kRowsOut + kRow]);
        fetch(walk, step + 1, kRow);
      });
    }

    template <int kLine>
    __forceinline__ void add(const float (&x)[kColumns][kWidth]) {
      for_each_product<kLine>([&](int tap, int row, int pixel, int column) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums_[tap][i] += ring_[row][pixel][i] * x[column][i];
      });
    }

    __forceinline__ void write_parts() {
      float* part = kernel_.args_.parts + i64(kernel_.row_block_) * kernel_.walks_.channels * kPositions;
      merge_columns<Sum<float>, kDepthwiseThreads, kWidth, kTaps, kDepthwiseExchange / kWidth>(
          kernel_.sharing(), [&](int tap, int i) { return Sum<float>{{sums_[tap][i]}}; },
          [&](int channel, int tap, const Sum<float>& merged) {
            part[filter_index(channel, kernel_.first_round_ * kTaps + tap)] = merged.fields[0];
          });
    }

   private:
    using Held = Strip<Program, kWidth, kPixels, kSpacing>;

    __forceinline__ void fetch(const Walk& walk, int step, int row) {
      const Start start = kernel_.output_row(walk, step, kRing - kRowsOut + row);
      strips_[row].fetch(program_, start.pixel, walk.left, kernel_.column_, walk.inside);
      is_real_[row] = start.is_real;
    }

    const Depthwise& kernel_;
    const Program& program_;
    const typename Held::Columns columns_;
    Row ring_[kRing];
    Held strips_[kRowsOut];
    bool is_real_[kRowsOut];
    float sums_[kTaps][kWidth] = {};
  };

  template <class A = Arguments>
  __forceinline__ auto make_sums() const {
    if constexpr (kConvolves) {
      return Sums<decltype(A::epilogue)>(*this);
    } else {
      return Idle(*this);
    }
  }

  template <class A = Arguments>
  __forceinline__ auto make_gradient() const {
    if constexpr (kHolds) {
      return Gradient<decltype(A::held)>(*this);
    } else {
      return Idle(*this);
    }
  }

  const Arguments& args_;
  const Walks& walks_;
  int row_block_;
  int first_round_;
  int first_column_;
  int block_columns_;
  int across_;
  int column_;
  int first_walk_;
};

}  // namespace spotweld::cuda
