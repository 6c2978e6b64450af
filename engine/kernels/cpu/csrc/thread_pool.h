// A pool of threads that divide numbered tasks among them. OpenMP would do, but not every compiler has it.
//
// The thread that calls `run` works on the tasks too. The pool's own threads are its "helpers".
#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

class ThreadPool {
 public:
  explicit ThreadPool(int64_t count) { resize(count); }

  ~ThreadPool() {
    stopping_ = true;
    wake(work_ready_);
    wake(needed_again_);
    for (auto& helper : helpers_) helper.join();
  }

  // The number of threads in use now, including the caller of `run`.
  int64_t size() const { return size_; }

  // Sets the number of threads in use. Missing helpers are started, and spare ones go to sleep.
  // Call it only between runs.
  void resize(int64_t count) {
    int64_t before = size_.exchange(count);
    if (count < before) wake(work_ready_);  // Spare helpers must move to wait on `needed_again_`.
    if (count > before) wake(needed_again_);
    for (int64_t i = helpers_.size() + 1; i < count; ++i) helpers_.emplace_back([this, i] { help(i); });
  }

  // Binds the i-th helper in use to cpus[i]. If the system refuses, the helper stays as it was.
  void pin([[maybe_unused]] const int64_t* cpus) {
#ifdef __linux__
    for (int64_t i = 0; i + 1 < size_; ++i) {
      cpu_set_t only;
      CPU_ZERO(&only);
      CPU_SET(cpus[i], &only);
      pthread_setaffinity_np(helpers_[i].native_handle(), sizeof only, &only);
    }
#endif
  }

  // Runs task(0) to task(count - 1), for one caller at a time. Threads claim tasks as they come
  // free, so a helper that has lost its core to another process holds up one task at most.
  template <class Task>
  void run(int64_t count, Task task) {
    if (size_ == 1 || count == 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    call_ = [](void* task, int64_t i) { (*static_cast<Task*>(task))(i); };
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) wake(work_ready_);
    work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  // How long a helper spins before it sleeps. This is longer than Python takes between two kernels,
  // and short enough that an idle worker uses no CPU.
  static constexpr std::chrono::microseconds kSpinTime{500};

  // Claims and runs tasks until none is unclaimed.
  void work() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);  // `run` cannot return during a claimed task, so these members are valid.
      --unfinished_;
      left = unclaimed_;
    }
  }

  // The life of the helper with this number, from 1 up. It is in use while number < size_.
  void help(int64_t number) {
    auto should_wake = [&] { return unclaimed_ > 0 || number >= size_ || stopping_; };
    while (!stopping_) {
      if (number >= size_) {
        std::unique_lock<std::mutex> lock(mutex_);
        needed_again_.wait(lock, [&] { return number < size_ || stopping_; });
      }
      work();
      auto spin_until = std::chrono::steady_clock::now() + kSpinTime;
      while (!should_wake() && std::chrono::steady_clock::now() < spin_until) std::this_thread::yield();
      if (should_wake()) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      work_ready_.wait(lock, should_wake);
      --sleepers_;
    }
  }

  void wake(std::condition_variable& waiting) {
    std::lock_guard<std::mutex> lock(mutex_);
    waiting.notify_all();
  }

  void (*call_)(void*, int64_t) = nullptr;
  void* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> size_{1}, unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable work_ready_;   // Helpers that are in use sleep on this between runs.
  std::condition_variable needed_again_;  // Spare helpers sleep on this.
  std::vector<std::thread> helpers_;
};

// Returns room for `count` items, aligned to a cache line, inside a buffer that is kept between calls.
template <class T>
T* scratch(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count + 64) buffer.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}
