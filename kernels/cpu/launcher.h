// The host side of the `cpu` backend.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "../arguments.h"

namespace drrsim::cpu {

// Those that both this build and this processor have, fastest first.
std::vector<std::string> instruction_sets();

// Returns when the kernel has finished. `meanwhile` is as for run_tasks.
void launch(Kernel kernel, const void* arguments, const Panel& panel, const std::string& instruction_set,
            int threads, const std::function<void()>& meanwhile);

}  // namespace drrsim::cpu
