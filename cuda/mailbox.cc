#include "cuda/mailbox.h"

#include <atomic>
#include <map>
#include <mutex>
#include <new>

#include "cuda/device.h"
#include "xla_ffi/common/fault_log.h"

namespace tbe::gpu {
namespace {

std::mutex mutex;
auto& mailboxes = *new std::map<int, Mailbox*>;  // Guarded by mutex. Kept until the process ends.

}  // namespace

Mailbox* MailboxOf(int ordinal) {
  const std::lock_guard lock(mutex);
  if (!mailboxes.contains(ordinal)) {
    void* memory = nullptr;
    Check(cudaHostAlloc(&memory, sizeof(Mailbox), cudaHostAllocMapped | cudaHostAllocPortable),
          "cudaHostAlloc");
    mailboxes[ordinal] = new (memory) Mailbox{};
  }
  return mailboxes[ordinal];
}

void CollectFaults() {
  const std::lock_guard lock(mutex);
  for (const auto& [ordinal, mailbox] : mailboxes) {
    if (!mailbox->full) continue;
    std::atomic_thread_fence(std::memory_order_acquire);
    RecordFault(mailbox->fault);
    std::atomic_thread_fence(std::memory_order_release);
    mailbox->full = 0;
  }
}

}  // namespace tbe::gpu
