// Threads for work outside XLA: one for each core, started when there is a task.
#pragma once

#include <sched.h>

#include <algorithm>
#include <system_error>
#include <thread>

#include "xla_ffi/cpu/threads.h"

namespace tbe::store {

inline const cpu::Threads& OwnThreads() {
  static const auto& threads = *new cpu::Threads(
      [] {
        cpu_set_t cores;
        return sched_getaffinity(0, sizeof cores, &cores) ? 1 : std::min(CPU_COUNT(&cores), 16);
      }(),
      [](std::function<void()> task) {
        try {
          std::thread(std::move(task)).detach();
        } catch (const std::system_error&) {  // The caller does the work.
        }
      });
  return threads;
}

}  // namespace tbe::store
