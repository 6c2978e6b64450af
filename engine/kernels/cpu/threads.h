// A pool of threads that share out numbered tasks. OpenMP would do, but not every `c++` has it.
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

class Threads {
 public:
  explicit Threads(int64_t count) { use(count); }

  ~Threads() {
    stopping_ = true;
    wake(alarm_);
    wake(recall_);
    for (auto& helper : helpers_) helper.join();
  }

  // The threads in use now, the caller's included.
  int64_t size() const { return size_; }

  // Between runs. It starts the helpers that are missing, and those that are too many go to sleep.
  void use(int64_t count) {
    int64_t before = size_.exchange(count);
    if (count < before) wake(alarm_);  // So that they move to where `run` does not wake them.
    if (count > before) wake(recall_);
    for (int64_t i = helpers_.size() + 1; i < count; ++i) helpers_.emplace_back([this, i] { help(i); });
  }

  // Keeps each helper in use on its CPU. If the system refuses, the helper stays as it was.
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
    if (sleepers_ > 0) wake(alarm_);
    work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  // Longer than Python takes between two kernels, and short enough for an idle worker to be idle.
  static constexpr std::chrono::microseconds kStayAwake{500};

  void work() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);  // A claim keeps `run` from returning, so these are current.
      --unfinished_;
      left = unclaimed_;
    }
  }

  void help(int64_t number) {
    auto called = [&] { return unclaimed_ > 0 || number >= size_ || stopping_; };
    while (!stopping_) {
      if (number >= size_) {
        std::unique_lock<std::mutex> lock(mutex_);
        recall_.wait(lock, [&] { return number < size_ || stopping_; });
      }
      work();
      auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      while (!called() && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
      if (called()) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      alarm_.wait(lock, called);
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
  std::condition_variable alarm_, recall_;  // For helpers in use, and for the others.
  std::vector<std::thread> helpers_;
};

// At least `count` items, aligned to a cache line, in a buffer that is kept between calls.
template <class T>
T* scratch(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count + 64) buffer.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}
