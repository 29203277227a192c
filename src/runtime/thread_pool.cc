#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <exception>
#include <memory>
#include <thread>

#include "base/arithmetic.h"

namespace onepass {
namespace {

/// A thread waits so long before it sleeps, which bridges the gap between a model's calls.
constexpr std::chrono::microseconds kWakefulTime(200);

void wait_while(const std::atomic<int>& word, int value) {
  const auto until = std::chrono::steady_clock::now() + kWakefulTime;
  while (word == value && std::chrono::steady_clock::now() < until) std::this_thread::yield();
  word.wait(value);
}

/// It is never destroyed, as its threads never end.
class ThreadPool {
 public:
  void run(int threads, int count, Executor::Task task, void* state) {
    grow(threads - 1);
    job_ = {task, state, count, std::min(threads, static_cast<int>(workers_.size()) + 1)};
    const auto helpers = workers_.begin() + (job_.threads - 1);
    std::for_each(workers_.begin(), helpers, [](Worker& worker) { worker.set_busy(1); });
    work(0);
    std::for_each(workers_.begin(), helpers, [](Worker& worker) { wait_while(worker.busy, 1); });
  }

 private:
  struct Job {
    Executor::Task task;
    void* state;
    int count;
    int threads;
  };

  struct alignas(kCacheLine) Worker {
    void set_busy(int value) {
      busy = value;
      busy.notify_all();
    }

    std::atomic<int> busy = 0;
  };

  void work(int thread) const {
    for (int index = thread; index < job_.count; index += job_.threads)
      job_.task(job_.state, index);
  }

  void grow(int workers) {
    for (int thread = static_cast<int>(workers_.size()) + 1; thread <= workers; ++thread) {
      Worker* const worker = &workers_.emplace_back();
      try {
        std::thread([this, worker, thread] {
          for (;; worker->set_busy(0)) {
            wait_while(worker->busy, 0);
            work(thread);
          }
        }).detach();
      } catch (const std::exception&) {
        workers_.pop_back();
        return;
      }
    }
  }

  std::deque<Worker> workers_;
  Job job_{};
};

std::atomic<bool> pool_is_taken = false;
ThreadPool* own_pool = nullptr;

// A child has none of its parent's threads.
[[maybe_unused]] const int kForgetsPool = pthread_atfork(nullptr, nullptr, [] {
  own_pool = nullptr;
  pool_is_taken = false;
});

}  // namespace

void run_on_own_threads(int threads, int count, Executor::Task task, void* state) {
  if (pool_is_taken.exchange(true)) {
    for (int index = 0; index < count; ++index) task(state, index);
    return;
  }
  const auto release = [](std::atomic<bool>* is_taken) { *is_taken = false; };
  const std::unique_ptr<std::atomic<bool>, decltype(release)> taken(&pool_is_taken, release);
  if (own_pool == nullptr) own_pool = new ThreadPool;
  own_pool->run(std::min(threads, count), count, task, state);
}

}  // namespace onepass
