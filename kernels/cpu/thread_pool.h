// A thread pool that, unlike GNU OpenMP's, still works in a forked child.
#pragma once

#include <functional>

namespace drrsim::cpu {

// Calls run(0) … run(tasks − 1) on at most `threads` threads, the caller's among them.
// Several threads may call this at once; they share the workers. The caller does any `meanwhile` before it
// joins in. That may run tasks too, but must not throw.
void run_tasks(int tasks, int threads, const std::function<void(int)>& run,
               const std::function<void()>& meanwhile);

}  // namespace drrsim::cpu
