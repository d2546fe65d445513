// Runs a block's threads as fibers. It is built without sanitizers, which would otherwise take a
// switch of stacks for an error; the kernels that it calls are built with them.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>

namespace shim {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 512 << 10;

enum class State { kReady, kInExchange, kAtBarrier, kDone };

struct Fiber {
  void* context[5];
  State state;
  unsigned mask;
  uint32_t value, received[kWarp];
  bool started;
};

std::mutex mutex;  // Guards everything below, for the whole of a launch.
Fiber fibers[kMostThreads];
void* scheduler[5];
const std::function<void()>* body;
void* shared_memory;
unsigned launches;

// Unlike swapcontext, these make no system call.
[[gnu::noipa]] void Jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void Switch(void** from, void** to) {
  if (!__builtin_setjmp(from)) Jump(to);
}

void Suspend(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  Switch(self.context, scheduler);
}

void Main() {
  while (true) {
    (*body)();
    Suspend(State::kDone);
  }
}

[[gnu::noipa]] void Start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, Main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void Resume(int thread) {
  threadIdx.x = thread;
  if (std::exchange(fibers[thread].started, true)) return Switch(scheduler, fibers[thread].context);
  Start();
}

// Wakes the lanes in `mask` if all of them wait with that mask.
void TryExchange(Fiber* warp, unsigned mask) {
  uint32_t values[kWarp] = {};
  for (unsigned left = mask; left; left &= left - 1) {
    const int lane = __builtin_ctz(left);
    if (warp[lane].state != State::kInExchange || warp[lane].mask != mask) return;
    values[lane] = warp[lane].value;
  }
  for (unsigned left = mask; left; left &= left - 1) {
    Fiber& fiber = warp[__builtin_ctz(left)];
    std::memcpy(fiber.received, values, sizeof(values));
    fiber.state = State::kReady;
  }
}

// Each thread runs as far as it can before the next starts, in an order that alternates. A missing
// synchronization then gives a wrong result, where lockstep would hide it.
void RunBlock(int threads, bool reversed) {
  for (int t = 0; t < threads; ++t) fibers[t].state = State::kReady;
  while (true) {
    int resumed = 0, done = 0, at_barrier = 0;
    for (int i = 0; i < threads; ++i) {
      const int t = reversed ? threads - 1 - i : i;
      if (fibers[t].state == State::kReady) {
        Resume(t);
        ++resumed;
      }
      done += fibers[t].state == State::kDone;
      at_barrier += fibers[t].state == State::kAtBarrier;
    }
    if (done == threads) return;
    if (at_barrier == threads) {
      for (int t = 0; t < threads; ++t) fibers[t].state = State::kReady;
    } else if (resumed == 0) {
      Fail("threads wait for others that have ended or that wait elsewhere");
    }
  }
}

}  // namespace

void Fail(const char* why) {
  std::fprintf(stderr, "CUDA shim: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
  std::abort();
}

void* SharedMemory() { return shared_memory; }

const uint32_t* Exchange(unsigned mask, uint32_t value) {
  const unsigned thread = threadIdx.x;
  if (!(mask >> thread % kWarp & 1)) Fail("a lane is missing from its own mask");
  Fiber& self = fibers[thread];
  self.mask = mask;
  self.value = value;
  self.state = State::kInExchange;
  TryExchange(fibers + thread / kWarp * kWarp, mask);
  Suspend(self.state);
  return self.received;
}

void Barrier() { Suspend(State::kAtBarrier); }

cudaError_t Run(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || grid.z != 1 ||
      block.x < 1 || block.x > kMostThreads || block.x % kWarp != 0 || block.y * block.z != 1 ||
      config.dynamicSmemBytes > 48 << 10) {
    return cudaErrorInvalidConfiguration;
  }
  const std::lock_guard lock(mutex);
  const auto shared = std::make_unique<char[]>(config.dynamicSmemBytes);
  shared_memory = shared.get();
  body = &thread;
  gridDim = grid;
  ++launches;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (unsigned i = 0; i < grid.x; ++i) {
      // Mixing the count's bits keeps a call's launches from always getting the same order.
      const unsigned order = launches * 0x9e3779b9u >> 30;
      blockIdx.x = order & 1 ? grid.x - 1 - i : i;
      std::memset(shared_memory, 0xff, config.dynamicSmemBytes);
      RunBlock(block.x, (order >> 1 ^ i) & 1);
    }
  }
  return cudaSuccess;
}

}  // namespace shim
