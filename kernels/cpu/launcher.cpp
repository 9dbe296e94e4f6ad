#include "launcher.h"

#include <memory>
#include <stdexcept>

#include "kernel_table.h"
#include "thread_pool.h"

namespace drrsim::cpu {
namespace {

struct InstructionSet {
  std::string name;
  const KernelTable* kernels;
};

const std::vector<InstructionSet>& supported_sets() {
  // Never deleted, since a daemon thread may still launch while the process exits.
  static const auto& sets = *new auto([] {
    std::vector<InstructionSet> found;
#ifdef DRRSIM_HAS_X86_KERNELS
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &avx512::kKernels});
    }
    if (has_avx2) found.push_back({"avx2", &avx2::kKernels});
#endif
    found.push_back({"baseline", &baseline::kKernels});
    return found;
  }());
  return sets;
}

const KernelTable& kernels_of(const std::string& instruction_set) {
  for (const InstructionSet& set : supported_sets()) {
    if (set.name == instruction_set) return *set.kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + instruction_set);
}

void* thread_scratch() {
  struct alignas(64) Scratch {
    unsigned char bytes[kScratchBytes];
  };
  // Zeroed, as kernels compute on spare lanes and stray denormals there would be slow.
  thread_local const auto scratch = std::make_unique<Scratch>();
  return scratch->bytes;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_sets()) names.push_back(set.name);
  return names;
}

void launch(Kernel kernel, const void* arguments, const Panel& panel, const std::string& instruction_set,
            int threads, const std::function<void()>& meanwhile) {
  const Entry& entry = kernels_of(instruction_set).entries[int(kernel)];
  run_tasks(
      panel.count * entry.tasks_per_image(panel), threads,
      [&](int task) { entry.run_task(arguments, task, thread_scratch()); }, meanwhile);
}

}  // namespace drrsim::cpu
