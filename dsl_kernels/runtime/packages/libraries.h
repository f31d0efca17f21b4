// Loads a package's kernels, and the two third-party libraries that they need.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "../native/moves.h"

namespace dsl_kernels {

struct Library {
  const char* name;
  const char* in_site_packages;
  const char* when_built;
};

struct Needs {
  const char* in_words;
  Library ffi, runtime;
};

extern const Needs kNeeds;

[[noreturn]] inline void fail(const std::string& message) {
  throw std::runtime_error("dsl-kernels: " + message);
}

[[noreturn]] inline void fail_for_want(const std::string& message) {
  fail(message + ". This package needs " + kNeeds.in_words + ".");
}

inline std::vector<std::string> places_of(const Library& library) {
  std::vector<std::string> places;
  if (const char* chosen = std::getenv("DSL_KERNELS_RUNTIME_PATH"); chosen && *chosen) {
    std::istringstream folders(chosen);
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (!folder.empty()) places.push_back(folder + "/" + library.name);
    }
    return places;
  }
  places.push_back(library.name);
  if (Dl_info torch; dladdr(reinterpret_cast<void*>(aoti_torch_get_dim), &torch)) {
    const std::string file = torch.dli_fname;  // site-packages/torch/lib/libtorch_cpu.so
    places.push_back(file.substr(0, file.rfind('/')) + "/../../" + library.in_site_packages);
  }
  places.push_back(library.when_built);
  return places;
}

inline void load_library(const Library& library, int scope) {
  std::string faults;
  for (const std::string& place : places_of(library)) {
    if (dlopen(place.c_str(), RTLD_NOW | scope)) return;
    faults += std::string(faults.empty() ? "" : "; ") + dlerror();
  }
  fail_for_want(std::string("cannot load ") + library.name + " (" + faults +
                "). Install it, or name its folder in DSL_KERNELS_RUNTIME_PATH");
}

// Kernels link to the CuTe DSL's library by name, and find tvm-ffi's symbols in the global scope.
inline void load_libraries() {
  [[maybe_unused]] static const bool are_loaded = [] {
    load_library(kNeeds.runtime, RTLD_LOCAL);
    struct sigaction before;  // Loading tvm-ffi replaces the server's SIGSEGV handler.
    sigaction(SIGSEGV, nullptr, &before);
    load_library(kNeeds.ffi, RTLD_GLOBAL);
    sigaction(SIGSEGV, &before, nullptr);
    if (!ffi().make_array) fail_for_want("this libtvm_ffi.so lacks a function");
    return true;
  }();
}

// A shared library embedded in the model's library. It is loaded at its first launch, and never
// unloaded.
class Kernel {
 public:
  const char* const name;

  constexpr Kernel(const char* name, const char* begin, const char* end)
      : name(name), begin_(begin), end_(end) {}

  TVMFFIObjectHandle function() {
    if (TVMFFIObjectHandle known = function_) return known;
    const std::lock_guard lock(mutex_);
    if (!function_) function_ = load();
    return function_;
  }

 private:
  TVMFFIObjectHandle load() const {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(
        fdopen(memfd_create("dsl_kernels", MFD_CLOEXEC), "w"), fclose);
    if (!file || !fwrite(begin_, end_ - begin_, 1, file.get()) || fflush(file.get())) {
      fail(std::string("cannot unpack ") + name + ": " + std::strerror(errno));
    }
    void* const library = dlopen(path_to(fileno(file.get())).c_str(), RTLD_NOW);
    void* const entry = library ? dlsym(library, "__tvm_ffi_" DSL_KERNELS_ENTRY_POINT) : nullptr;
    if (!entry) fail_for_want(std::string("cannot load ") + name + ": " + dlerror());
    forget_path(library);

    decltype(&TVMFFIFunctionCreate) create = ffi().find("TVMFFIFunctionCreate", create);
    TVMFFIObjectHandle function = nullptr;
    create(nullptr, reinterpret_cast<TVMFFISafeCallType>(entry), nullptr, &function);
    return function;
  }

  // A backtrace, such as tvm-ffi takes for every error, opens each library by its path. By then the
  // descriptor belongs to some other file, and mapping that as a library can crash the process.
  static void forget_path(void* library) {
    link_map* map = nullptr;
    dlinfo(library, RTLD_DI_LINKMAP, &map);
    std::memcpy(map->l_name, "/gone", std::strlen("/proc"));
  }

  // `dlopen` caches libraries by path, and file descriptors are reused. To make the path unique, it
  // encodes the file's inode number as a sequence of "./" and "/".
  static std::string path_to(int descriptor) {
    struct stat status {};
    fstat(descriptor, &status);
    std::string path = "/proc/self/./fd/";
    for (auto bits = status.st_ino; bits; bits >>= 1) path += bits & 1 ? "./" : "/";
    return path + std::to_string(descriptor);
  }

  const char *const begin_, *const end_;
  std::atomic<TVMFFIObjectHandle> function_ = nullptr;
  std::mutex mutex_;
};

#define DSL_KERNELS_EMBED(kernel, name, file)                                                   \
  asm(".pushsection .rodata\n" #kernel "_begin: .incbin \"" file "\"\n"                         \
      #kernel "_end: .popsection");                                                             \
  extern "C" __attribute__((visibility("hidden"))) const char kernel##_begin[], kernel##_end[]; \
  Kernel kernel(name, kernel##_begin, kernel##_end);

}  // namespace dsl_kernels
