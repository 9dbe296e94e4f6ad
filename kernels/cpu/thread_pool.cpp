#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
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
  int& vacancies;  // Shared with any job that this one is started beside.
  std::atomic<long long> next_task{0};
  std::atomic<int> helpers{0};

  void drain() noexcept {
    for (auto task = next_task++; task < tasks; task = next_task++) run(int(task));
  }
};

// Those of the job beside which this thread is working.
thread_local int* shared_vacancies = nullptr;

class Pool {
 public:
  void run(Job& job, int workers, const std::function<void()>& meanwhile) {
    std::unique_lock lock(mutex_);
    for (; workers_ < workers; ++workers_) std::thread([this] { work(); }).detach();
    open_jobs_.push_back(&job);
    has_open_job_ = next_job();
    lock.unlock();
    job_opened_.notify_all();

    if (meanwhile) {
      int* const outer = std::exchange(shared_vacancies, &job.vacancies);
      meanwhile();
      shared_vacancies = outer;
    }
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
    has_open_job_ = next_job();
  }

  Job* next_job() const {
    const auto found =
        std::find_if(open_jobs_.begin(), open_jobs_.end(), [](const Job* job) { return job->vacancies > 0; });
    return found == open_jobs_.end() ? nullptr : *found;
  }

  [[noreturn]] void work() {
    const auto has_work = [this] { return has_open_job_.load(); };
    for (;;) {
      spin_briefly_until(has_work);
      std::unique_lock lock(mutex_);
      Job* found = nullptr;
      job_opened_.wait(lock, [&] { return (found = next_job()) != nullptr; });
      Job& job = *found;
      ++job.helpers;
      --job.vacancies;
      has_open_job_ = next_job();
      lock.unlock();

      job.drain();

      lock.lock();
      ++job.vacancies;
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
  const int workers = std::min(threads, tasks + bool(meanwhile)) - 1;
  int vacancies = meanwhile ? threads - 1 : workers;
  Job job{run, tasks, shared_vacancies ? *shared_vacancies : vacancies};
  if (workers > 0) {
    pool->run(job, workers, meanwhile);
  } else {
    if (meanwhile) meanwhile();
    job.drain();
  }
}

}  // namespace drrsim::cpu
