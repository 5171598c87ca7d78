// A plan is plain data: buffers, and the kernels that read and write them. Both engines run the same plan.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/graph.hpp"

namespace spotweld {

using BufferId = int;

enum class Place : std::uint8_t {
  External,   ///< An input or an output: the caller passes its pointer.
  Saved,      ///< In the block that the caller keeps from one segment to the next.
  Workspace,  ///< In the block that lasts for one segment.
  Output,     ///< In the memory of its `host`, an output that its last reader writes.
};

struct Buffer {
  std::string name;  ///< Of an external buffer.
  Shape shape;
  Strides strides;  ///< Of an external buffer.
  DType dtype = DType::Float32;
  Place place = Place::Workspace;
  bool aligned = true;  ///< To 16 bytes.
  /// Holds a reduction or a weight gradient. One kernel without a core reads it, element for element, so an engine
  /// may keep partial results in it and merge them there. Its type is the `real` of the kernel that writes it.
  bool partial = false;
  /// Dense by default. An engine that lays an internal buffer out in its own way sets this before `allocate`.
  int64_t bytes = 0;
  int64_t offset = 0;        ///< Into its block, set by `allocate`.
  BufferId host = -1;        ///< Likewise.
  bool is_bits = false;      ///< An engine has packed this condition.
  bool is_borrowed = false;  ///< It is in another plan's saved block, as that plan has laid it out, and is only read.
  bool is_inlined = false;   ///< It is in no memory: an engine runs its kernel as a prologue of each reader.
};

/// A coordinate that can miss its source. Where it does not, it adds `stride` times its value to the address.
struct Guard {
  Coordinate coordinate;
  int64_t extent = 0;
  int64_t stride = 0;

  bool operator==(const Guard&) const = default;
};

/// Where a kernel finds the element for an index: at `offset + strides . index`, plus what the guards add.
/// It reads zero if a guard misses. An axis of size 1 has stride 0.
struct Access {
  BufferId buffer = -1;
  int64_t offset = 0;
  Strides strides;
  std::vector<Guard> guards;

  bool operator==(const Access&) const = default;
};

/// A core's operand: an image, without guards and with contiguous channels. That of a matrix product is
/// 1,1,rows,channels, a filter K,1,taps,C, and a resampling's is `as_planes`. The rows of a weight gradient's `dy` are
/// evenly spaced; filters and the operands of a pooling's gradient are dense.
struct Operand {
  Shape shape;
  Access access;
};

/// A program's values are numbered: its core's results, then its loads, indices, scalars, constants and instructions.
using Register = int;

struct Instruction {
  Op op = Op::Copy;  ///< Pointwise.
  std::array<Register, 3> args{};
  DType dtype = DType::Float32;  ///< What an `Op::Cast` rounds to.
};

/// What a kernel computes for each element.
struct Program {
  int core_results = 0;
  std::vector<Access> loads;
  std::vector<int> indices;  ///< The element's coordinates along these axes.
  std::vector<int> scalars;  ///< Positions in `Memory::scalars`.
  std::vector<double> constants;
  std::vector<Instruction> code;

  [[nodiscard]] Register first_load() const { return core_results; }
  [[nodiscard]] Register first_index() const { return first_load() + length(loads); }
  [[nodiscard]] Register first_scalar() const { return first_index() + length(indices); }
  [[nodiscard]] Register first_constant() const { return first_scalar() + length(scalars); }
  [[nodiscard]] Register first_instruction() const { return first_constant() + length(constants); }
  [[nodiscard]] int registers() const { return first_instruction() + length(code); }

  /// For each register, whether one of `results` depends on it.
  [[nodiscard]] std::vector<bool> needed_for(const std::vector<Register>& results) const;
};

/// One convolution. With the filter `w` as K,R,S,C, it maps C channels to K, or K to C if it is transposed.
/// The operands have one type, or two FP8 types. Sums of int8 are exact, fit int32, and are then rounded to `real`.
struct Product : Term {
  Operand x;
  Operand w;
};

/// One result: the sum of the products. If none has a window, the kernel's shape may have any rank.
/// A product with groups or batches is the only one. 8-bit operands are those of all products, or of none.
struct Convolution {
  std::vector<Product> products;
};

/// Writes a K,R,S,C/groups filter's gradient to a partial buffer. Its kernel has no program, and no 8-bit operand.
struct WeightGradient {
  Operand x;
  Operand dy;
  Window window;
  int64_t groups = 1;
  BufferId result = -1;
  bool tf32 = false;
};

/// Pools a value that `prologue` computes for each element of `input`; padding takes no part.
/// Results: the sum; or the maximum and its tap.
struct Pooling {
  bool maximum = false;
  Window window;
  Shape input;
  Program prologue;
  Register value = 0;
};

/// One result: the sum of `dy` over the windows that hold the element; with `argmax`, over those that chose it.
struct PoolingGradient {
  Window window;
  Operand dy;
  std::optional<Operand> argmax;
};

/// One result: the weighted sum of `x` over the element's span on each axis.
struct Resampling : Resample {
  Operand x;
};

/// Work for the caller, not the engine: `result` takes every rank's `message`, in the order of the ranks. Both are
/// dense internal buffers. Its kernel has no program and is a step of its own, and such steps must keep their order.
struct AllGather {
  Access message;
  BufferId result = -1;
  int tag = 0;
};

using Core = std::variant<std::monostate, Convolution, WeightGradient, Pooling, PoolingGradient, Resampling, AllGather>;

/// The value has been rounded to the buffer's type. A concatenation's buffer has a store for each piece, and is the
/// only kind that several kernels write. A kernel depends on all writers of such a buffer that come before it.
struct Store {
  Register value = 0;
  BufferId buffer = -1;
  /// Empty if it fills the buffer densely. Otherwise an element goes to `offset + strides . index`.
  Strides strides;
  int64_t offset = 0;
};

/// Fills a partial buffer: with sums, maxima or minima (NaN wins both), or for `Op::Moments` with all the means and
/// then all the biased variances.
struct Reduction {
  Op op = Op::Sum;
  Register value = 0;
  BufferId buffer = -1;
};

constexpr int64_t kMaxDirect = 2048;

struct Kernel {
  Shape shape;                  ///< The program runs once for each of its elements. The rank is at least 1.
  DType real = DType::Float32;  ///< Arithmetic is in this type: fp32 or fp64.
  Core core;
  Program program;
  std::vector<Store> stores;
  std::vector<Reduction> reductions;
  /// The axes of every reduction. Behind a core they are all the rows; behind a convolution also those of each image.
  AxisRange reduced;
  /// The kernel has no core, at most `kMaxDirect` elements, and reduces them to one. So one block can do it all: the
  /// reductions' buffers are not partial, and take the final values, rounded to their types.
  bool direct = false;
  std::string label;

  [[nodiscard]] bool has_core() const { return !std::holds_alternative<std::monostate>(core); }
};

/// One launch. The planner gives several kernels a step only if they are small, independent and without a core.
struct Step {
  std::vector<Kernel> kernels;
  bool chained = false;       ///< An engine has put kernels behind those that feed them.
  std::string_view skeleton;  ///< What an engine runs it on, if it has a choice.
};

/// Null for a step that an engine runs.
inline const AllGather* all_gather_of(const Step& step) { return std::get_if<AllGather>(&step.kernels[0].core); }

struct Segment {
  std::vector<Step> steps;
  int64_t workspace_bytes = 0;  ///< Set by `allocate`.
};

/// A number that each call passes by value.
struct Scalar {
  std::string name;
  DType dtype = DType::Float32;
};

struct KernelPlan {
  /// The graph's inputs come first, then its outputs that are not in place, each in the order of their declaration.
  std::vector<Buffer> buffers;
  int inputs = 0;
  int externals = 0;
  std::vector<Scalar> scalars;  ///< In the order of their declaration.
  std::vector<Segment> segments;
  int64_t saved_bytes = 0;  ///< Set by `allocate`.

  [[nodiscard]] DType dtype(const Access& access) const { return buffers[access.buffer].dtype; }
  [[nodiscard]] DType dtype(const Operand& operand) const { return dtype(operand.access); }
};

template <class MaybeConstPlan, class Visit>
void for_each_kernel(MaybeConstPlan& plan, Visit visit) {
  for (auto& segment : plan.segments) {
    for (auto& step : segment.steps) std::ranges::for_each(step.kernels, visit);
  }
}

/// Calls `visit` with each access through which a kernel reads.
template <class MaybeConstKernel, class Visit>
void for_each_access(MaybeConstKernel& kernel, Visit visit) {
  for (auto& load : kernel.program.loads) visit(load);
  if (auto* convolution = std::get_if<Convolution>(&kernel.core)) {
    for (auto& product : convolution->products) {
      visit(product.x.access);
      visit(product.w.access);
    }
  } else if (auto* weights = std::get_if<WeightGradient>(&kernel.core)) {
    visit(weights->x.access);
    visit(weights->dy.access);
  } else if (auto* pooling = std::get_if<Pooling>(&kernel.core)) {
    for (auto& load : pooling->prologue.loads) visit(load);
  } else if (auto* gradient = std::get_if<PoolingGradient>(&kernel.core)) {
    visit(gradient->dy.access);
    if (gradient->argmax) visit(gradient->argmax->access);
  } else if (auto* resampling = std::get_if<Resampling>(&kernel.core)) {
    visit(resampling->x.access);
  } else if (auto* collective = std::get_if<AllGather>(&kernel.core)) {
    visit(collective->message);
  }
}

/// The buffers that a kernel reads, and those that it writes.
std::vector<BufferId> reads(const Kernel& kernel);
std::vector<BufferId> writes(const Kernel& kernel);
/// Both, for a step; each buffer once.
std::vector<BufferId> touches(const Step& step);
/// How many of a kernel's accesses are to these buffers.
int count_reads(const Kernel& kernel, const std::vector<BufferId>& buffers);

/// Whether each image of a convolution's result can have tiles of its own, with little waste.
bool has_large_images(const Shape& shape);

/// Whether a kernel loads a partial buffer.
bool merges_parts(const KernelPlan& plan, const Kernel& kernel);

/// Whether an access visits consecutive elements as the index walks through `shape`.
bool is_dense(const Access& access, const Shape& shape);
/// The distance between its rows, if an access is to a matrix: rows that are contiguous, evenly spaced and apart.
std::optional<int64_t> row_pitch(const Access& access, const Shape& shape);
Access destination(const Kernel& kernel, const Store& store);

/// Of the two blocks, and of each buffer in them.
constexpr int kBlockAlignment = 256;

/// Gives each internal buffer its place and offset. Buffers that are never alive together share memory, so a later
/// segment overwrites the saved block: to run it twice, `prune` it.
void allocate(KernelPlan& plan);

}  // namespace spotweld
