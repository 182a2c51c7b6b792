// Linked into an extension on a real GPU, to tell which of its kernels were launched.
//
// The linker sends the extension's calls of these functions here first. It costs a launch one look-up.
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace {

using Word = intptr_t;

struct Kernel {
  Word binary, name;
  bool is_noted;
};

struct Probe {
  std::mutex mutex;
  std::unordered_map<Word, Word> binaries;   // By the runtime's handle.
  std::unordered_map<Word, Kernel> kernels;  // By the address of the host function, or by a handle.
  std::vector<Kernel*> launched;
};

Probe& probe() {
  static auto* made = new Probe;
  return *made;
}

void note(Word function) {
  std::lock_guard lock(probe().mutex);
  auto found = probe().kernels.find(function);
  if (found == probe().kernels.end() || found->second.is_noted) return;
  found->second.is_noted = true;
  probe().launched.push_back(&found->second);
}

}  // namespace

// Every argument of these functions, and each half of a `dim3`, is passed as one word.
#define WORDS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j
#define WRAP(NAME, AFTERWARDS)                                       \
  extern "C" [[gnu::weak]] Word __real_##NAME(WORDS);                \
  extern "C" Word __wrap_##NAME(WORDS) {                             \
    const Word result = __real_##NAME(a, b, c, d, e, f, g, h, i, j); \
    AFTERWARDS;                                                      \
    return result;                                                   \
  }
#define LOCKED(STATEMENT)              \
  std::lock_guard lock(probe().mutex); \
  STATEMENT

WRAP(__cudaRegisterFatBinary, LOCKED(probe().binaries[result] = a))
WRAP(__cudaRegisterFunction, LOCKED((probe().kernels[b] = {probe().binaries[a], d, false})))
WRAP(__cudaGetKernel, LOCKED(probe().kernels[*reinterpret_cast<Word*>(a)] = probe().kernels[b]))
WRAP(__cudaLaunchKernel, note(a))
WRAP(cudaLaunchKernel, note(a))
WRAP(cudaLaunchCooperativeKernel, note(a))
WRAP(cudaLaunchKernelExC, note(b))

// Gives one kernel that was launched since it was last given. False if there is none.
extern "C" bool harness_take_launch(Word* binary, Word* name) {
  std::lock_guard lock(probe().mutex);
  if (probe().launched.empty()) return false;
  Kernel& kernel = *probe().launched.back();
  probe().launched.pop_back();
  kernel.is_noted = false;
  *binary = kernel.binary;
  *name = kernel.name;
  return true;
}
