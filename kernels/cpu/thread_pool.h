// A thread pool that, unlike GNU OpenMP's, still works in a forked child.
#pragma once

#include <functional>

namespace drrsim::cpu {

// Calls run(0) … run(tasks − 1) on at most `threads` threads, the caller's among them.
// Several threads may call this at once; they share the workers.
void run_tasks(int tasks, int threads, const std::function<void(int)>& run);

}  // namespace drrsim::cpu
