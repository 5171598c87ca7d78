#include "cuda/jit/nvrtc.hpp"

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "base/fingerprint.hpp"
#include "base/math.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/library.hpp"

namespace spotweld::cuda {
namespace {

/// The part of nvrtc.h that Spotweld uses. Every function returns 0 on success.
struct Nvrtc {
  using Strings = const char* const*;

  Library library;
  int major = 0;
  int minor = 0;

  SPOTWELD_IMPORT(nvrtcVersion, int(int* major, int* minor));
  SPOTWELD_IMPORT(nvrtcGetNumSupportedArchs, int(int* count));
  SPOTWELD_IMPORT(nvrtcGetSupportedArchs, int(int* capabilities));
  SPOTWELD_IMPORT(nvrtcGetErrorString, const char*(int status));
  SPOTWELD_IMPORT(nvrtcCreateProgram,
                  int(void** program, const char* text, const char* name, int headers, Strings texts, Strings names));
  SPOTWELD_IMPORT(nvrtcDestroyProgram, int(void** program));
  SPOTWELD_IMPORT(nvrtcCompileProgram, int(void* program, int count, Strings options));
  SPOTWELD_IMPORT(nvrtcGetProgramLogSize, int(void* program, std::size_t* size));
  SPOTWELD_IMPORT(nvrtcGetProgramLog, int(void* program, char* log));
  SPOTWELD_IMPORT(nvrtcGetCUBINSize, int(void* program, std::size_t* size));
  SPOTWELD_IMPORT(nvrtcGetCUBIN, int(void* program, char* cubin));

  void require(int status) const {
    if (status != 0) fail("nvrtc: {}", nvrtcGetErrorString(status));
  }
};

std::mutex folders_mutex;
std::vector<std::string> nvrtc_folders;

Nvrtc open_nvrtc() {
  const std::scoped_lock lock(folders_mutex);
  std::vector<std::filesystem::path> folders(nvrtc_folders.begin(), nvrtc_folders.end());
  folders.emplace_back();  // A bare file name goes through the system's search path.
  // A driver cannot load the code of a later major version.
  const bool takes_13 = driver_major().value_or(13) >= 13;
  for (const auto& folder : folders) {
    for (const char* file :
         takes_13 ? std::vector{"libnvrtc.so.13", "libnvrtc.so.12"} : std::vector{"libnvrtc.so.12"}) {
      Library library(folder / file);
      if (!library.found()) continue;
      Nvrtc api{std::move(library)};
      api.require(api.nvrtcVersion(&api.major, &api.minor));
      // NVRTC opens its builtins by bare name, which outside the search path only finds what is already loaded.
      const Library builtins(folder / fmt::format("libnvrtc-builtins.so.{}.{}", api.major, api.minor));
      return api;
    }
  }
  fail("nvrtc: found {} in {} or on the library path; try `pip install {}`",
       takes_13 ? "neither libnvrtc.so.13 nor libnvrtc.so.12" : "no libnvrtc.so.12, which a driver for CUDA 12 needs,",
       nvrtc_folders, takes_13 ? "'nvidia-cuda-nvrtc<14'" : "nvidia-cuda-nvrtc-cu12");
}

const Nvrtc& nvrtc() {
  static const Nvrtc api = open_nvrtc();
  return api;
}

std::vector<std::string> options_for(std::string_view architecture) {
  const auto known = nvrtc_architecture(architecture);
  if (!known)
    fail("nvrtc: version {}.{} is too old for {}; install a later one", nvrtc().major, nvrtc().minor, architecture);
  std::vector<std::string> options{"-arch=" + *known, "-std=c++20", "-default-device", "--ptxas-options=-v"};
  // NVRTC's own cache would start the driver, and on a hit there would be no report from ptxas.
  if (nvrtc_version() >= std::pair(12, 9)) options.emplace_back("-no-cache");
  return options;
}

/// The largest number that ptxas reports in a unit, as in "Used 168 registers". There is one for each function.
int reported(const std::string& log, std::string_view unit) {
  int largest = -1;
  for (auto end = log.find(unit); end != std::string::npos; end = log.find(unit, end + 1)) {
    const auto begin = log.find_last_not_of("0123456789", end - 1) + 1;
    if (begin < end) largest = std::max(largest, std::stoi(log.substr(begin, end - begin)));
  }
  check(largest >= 0, "nvrtc: the log has no figure for{}; does the source define a kernel?\n{}", unit, log);
  return largest;
}

}  // namespace

void set_nvrtc_folders(std::vector<std::string> folders) {
  const std::scoped_lock lock(folders_mutex);
  nvrtc_folders = std::move(folders);
}

std::pair<int, int> nvrtc_version() { return {nvrtc().major, nvrtc().minor}; }

std::optional<std::string> nvrtc_architecture(std::string_view architecture) {
  const Nvrtc& api = nvrtc();
  int count = 0;
  api.require(api.nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  api.require(api.nvrtcGetSupportedArchs(known.data()));
  const int wanted = std::stoi(std::string(architecture.substr(3)));
  for (int capability = wanted; capability / 10 == wanted / 10; --capability) {
    if (contains(known, capability))
      return capability == wanted ? std::string(architecture) : fmt::format("sm_{}", capability);
  }
  return {};
}

std::uint64_t headers_fingerprint() {
  static const std::uint64_t hash = [] {
    std::string all;
    for (const Header& header : kernel_headers()) all.append(header.name).append(header.text);
    return fingerprint(all);
  }();
  return hash;
}

std::string describe_toolchain(std::string_view architecture) {
  return fmt::format("NVRTC {}.{} {} {:016x}\n", nvrtc().major, nvrtc().minor, options_for(architecture),
                     headers_fingerprint());
}

Binary run_nvrtc(const Source& source, std::string_view architecture) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : kernel_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  void* program = nullptr;
  api.require(api.nvrtcCreateProgram(&program, source.text.c_str(), (source.name + ".cu").c_str(), length(names),
                                     texts.data(), names.data()));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    api.require(get_size(program, &size));
    std::string bytes(size, '\0');
    api.require(get(program, bytes.data()));
    return bytes;
  };

  const std::vector<std::string> options = options_for(architecture);
  std::vector<const char*> pointers(options.size());
  std::ranges::transform(options, pointers.begin(), [](const std::string& option) { return option.c_str(); });
  const int status = api.nvrtcCompileProgram(program, length(pointers), pointers.data());
  const std::string log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).c_str();  // Up to its final zero.
  check(status == 0, "nvrtc: cannot compile {} for {} ({}):\n{}", source.name, architecture,
        api.nvrtcGetErrorString(status), log);
  // Spilled registers live in the stack frame, so its size covers both.
  return {.cubin = fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
          .registers = reported(log, " registers"),
          .local_bytes = reported(log, " bytes stack frame"),
          .log = log};
}

}  // namespace spotweld::cuda
