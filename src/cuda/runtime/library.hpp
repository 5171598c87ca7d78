// A shared library opened at run time, so that one build works with or without CUDA.
#pragma once

#include <dlfcn.h>

#include <string>
#include <utility>

#include "base/check.hpp"

namespace spotweld::cuda {

/// Stays loaded for as long as the process lives.
class Library {
 public:
  explicit Library(std::string path) : path_(std::move(path)), handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) error_ = dlerror();
  }

  [[nodiscard]] bool found() const { return handle_ != nullptr; }

  /// Why it was not found, in the loader's words.
  [[nodiscard]] const std::string& error() const { return error_; }

  /// Null if the library lacks it.
  template <class Signature>
  Signature* find(const char* name) const {
    return found() ? reinterpret_cast<Signature*>(dlsym(handle_, name)) : nullptr;
  }

  template <class Signature>
  Signature* function(const char* name) const {
    auto* address = find<Signature>(name);
    check(address != nullptr, "cuda: {} lacks {}; Spotweld needs CUDA 12.1 or later", path_, name);
    return address;
  }

 private:
  std::string path_;
  void* handle_;
  std::string error_;
};

}  // namespace spotweld::cuda

/// Declares a member that points at the function of the same name in the enclosing struct's `library`.
#define SPOTWELD_IMPORT(name, ...) \
  decltype(library.function<__VA_ARGS__>("")) name = library.function<__VA_ARGS__>(#name)
