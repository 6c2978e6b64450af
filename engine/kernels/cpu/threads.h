// A pool of threads that share out numbered tasks. OpenMP would do, but not every `c++` has it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

class Threads {
 public:
  explicit Threads(int64_t count) {
    for (int64_t i = 1; i < count; ++i) helpers_.emplace_back([this] { help(); });
  }

  ~Threads() {
    stopping_ = true;
    wake_helpers();
    for (auto& helper : helpers_) helper.join();
  }

  int64_t size() const { return helpers_.size() + 1; }

  // Runs task(0) to task(count - 1), for one caller at a time. Threads claim tasks as they come
  // free, so a helper that has lost its core to another process holds up one task at most.
  template <class Task>
  void run(int64_t count, Task task) {
    if (helpers_.empty() || count == 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    call_ = [](void* task, int64_t i) { (*static_cast<Task*>(task))(i); };
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) wake_helpers();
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

  void help() {
    auto called = [this] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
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

  void wake_helpers() {
    std::lock_guard<std::mutex> lock(mutex_);
    alarm_.notify_all();
  }

  void (*call_)(void*, int64_t) = nullptr;
  void* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> helpers_;
};

// At least `count` items, aligned to a cache line, in a buffer that is kept between calls.
template <class T>
T* scratch(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count + 64) buffer.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}
