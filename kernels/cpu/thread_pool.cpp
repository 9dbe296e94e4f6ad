#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace drrsim::cpu {
namespace {

// A render is several launches in a row, and waking a sleeping thread takes as long as a small one.
constexpr std::chrono::microseconds kSpinTime{200};

template <class Condition>
void spin_briefly_until(Condition is_met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!is_met() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

struct Job {
  const std::function<void(int)>& run;
  const int tasks;
  int vacancies;
  std::atomic<long long> next_task{0};
  std::atomic<int> helpers{0};

  void drain() noexcept {
    for (auto task = next_task++; task < tasks; task = next_task++) run(int(task));
  }
};

class Pool {
 public:
  void run(Job& job, const std::function<void()>& meanwhile) {
    std::unique_lock lock(mutex_);
    for (; workers_ < job.vacancies; ++workers_) std::thread([this] { work(); }).detach();
    open_jobs_.push_back(&job);
    has_open_job_ = true;
    lock.unlock();
    job_opened_.notify_all();

    if (meanwhile) meanwhile();
    job.drain();

    lock.lock();
    close(job);
    lock.unlock();
    const auto is_done = [&] { return job.helpers == 0; };
    spin_briefly_until(is_done);
    lock.lock();
    helper_left_.wait(lock, is_done);
  }

 private:
  void close(Job& job) {
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
    has_open_job_ = !open_jobs_.empty();
  }

  [[noreturn]] void work() {
    const auto has_work = [this] { return has_open_job_.load(); };
    for (;;) {
      spin_briefly_until(has_work);
      std::unique_lock lock(mutex_);
      job_opened_.wait(lock, has_work);
      Job& job = *open_jobs_.front();
      ++job.helpers;
      if (--job.vacancies == 0) close(job);
      lock.unlock();

      job.drain();

      lock.lock();
      close(job);
      --job.helpers;
      helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_, helper_left_;
  std::vector<Job*> open_jobs_;
  std::atomic<bool> has_open_job_{false};
  int workers_ = 0;
};

// Never deleted: detached workers wait on it until the process ends. A forked child inherits none of them,
// and perhaps a locked mutex, so it starts a pool of its own.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void run_tasks(int tasks, int threads, const std::function<void(int)>& run,
               const std::function<void()>& meanwhile) {
  Job job{run, tasks, std::min(threads, tasks + bool(meanwhile)) - 1};
  if (job.vacancies > 0) {
    pool->run(job, meanwhile);
  } else {
    if (meanwhile) meanwhile();
    job.drain();
  }
}

}  // namespace drrsim::cpu
