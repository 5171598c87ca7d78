// A GPU: what kernels are planned for, and how they are loaded and launched.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "cuda/compiler.hpp"
#include "graph/dtype.hpp"

namespace spotweld::cuda {

/// What kernels are planned for. The default is an H100.
struct Hardware {
  int capability = 90;
  int multiprocessors = 132;
  int shared_bytes = 227 * 1024;  ///< The most that one block may ask for.

  /// NVRTC's name for it.
  [[nodiscard]] std::string architecture() const;
};

struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> words{};
};

/// A box is as wide as the 128-byte swizzle.
inline std::uint32_t box_columns(DType dtype) { return 128 / size_of(dtype); }

/// An 8- or 16-bit tensor as TMA sees it, fastest axis first.
struct TensorMapLayout {
  DType dtype = DType::BFloat16;
  int rank = 0;
  std::array<std::uint64_t, 4> sizes{};
  std::array<std::uint64_t, 3> byte_strides{};  ///< Of every axis but the first.
  std::array<std::uint32_t, 4> steps{1, 1, 1, 1};
  std::array<std::uint32_t, 4> box{};  ///< Of a tiled map.
  std::uint32_t pixels = 0;            ///< If not zero, this is an im2col map that loads so many pixels at once.
  std::array<int, 2> lower{};          ///< An im2col map's corners: width, then height.
  std::array<int, 2> upper{};
};

/// Needs a `Device::Scope`.
void encode(TensorMap& map, const TensorMapLayout& layout, void* address);

struct Function {
  void* handle = nullptr;
  const char* name = "";
};

struct LaunchShape {
  int blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  bool cooperative = false;  ///< All blocks run at once, so they may wait for each other.
};

class Device {
 public:
  /// Lives as long as the process. Throws an error that says what is missing.
  static Device& get(int ordinal);
  /// The GPU that this thread last chose, or 0.
  static int current();

  /// Makes the device's primary context current on this thread, for a scope. The calls below need one.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    void* previous_ = nullptr;
    bool switched_ = false;
  };

  [[nodiscard]] const Hardware& hardware() const { return hardware_; }

  /// Loads a binary once, and never unloads it: a CUDA graph may still hold the kernel.
  Function load(const std::shared_ptr<const Binary>& binary, const std::string& name, int shared_bytes);

  /// Queues a kernel whose one parameter is `arguments`. With `early`, it may start before the stream's previous
  /// kernel has ended (programmatic dependent launch), and must wait for that kernel itself.
  static void launch(Function function, const LaunchShape& shape, void* arguments, void* stream, bool early);

 private:
  explicit Device(int ordinal);

  struct State;
  Hardware hardware_;
  std::shared_ptr<State> state_;
};

}  // namespace spotweld::cuda
