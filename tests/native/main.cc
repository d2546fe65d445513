// Usage: PROGRAM FIRST_SEED SEEDS
#include <unistd.h>

#include <csignal>

#include "tests/native/tests.h"
#include "xla_ffi/common/calls.h"
#include "xla_ffi/cpu/kernels.h"

// A request for a huge block fails as it would on a small machine. The sanitizer's would abort.
void* operator new[](size_t bytes) {
  if (bytes > 256 << 20) throw std::bad_alloc();
  return operator new(bytes);
}
void operator delete[](void* block) noexcept { operator delete(block); }
void operator delete[](void* block, size_t) noexcept { operator delete(block); }

int main(int count, char** arguments) {
  using namespace tbe::test;
  using tbe::Text;
  using enum Scene::Size;
  using tbe::store::test::running;
  const struct {
    const char* name;
    void (*run)(Random&, Scene::Size);
    Scene::Size size;
    uint64_t one_in;  // Of the seeds.
  } tests[] = {{"lookup", TestLookup, kSmall, 1},
               {"gradients", TestGradients, kSmall, 2},
               {"quantize", TestQuantize, kSmall, 4},
               {"move", TestMove, kSmall, 2},
               {"bad values", TestBadValues, kSmall, 4},
               {"lookup on threads", TestLookup, kThreads, 200},
               {"gradients on threads", TestGradients, kThreads, 400},
               {"move on threads", TestMove, kThreads, 200},
               {"bad values on threads", TestBadValues, kThreads, 400},
               {"streaming lookup", TestLookup, kStreaming, 2000},
               {"fuzz arrays", FuzzArrays, kSmall, 10},
               {"fuzz a store", FuzzStore, kSmall, 20}};

  EXPECT(count == 3, "expected a first seed and a number of seeds");
  const uint64_t first = std::stoull(arguments[1]), seeds = std::stoull(arguments[2]);
  // Names the test that hangs, or that a sanitizer ends.
  for (const int signal : {SIGALRM, SIGABRT}) {
    std::signal(signal, [](int) {
      std::fprintf(stderr, "FAILED %s\n", running.c_str());
      std::_Exit(1);
    });
  }
  for (const auto& test : tests) {
    for (uint64_t seed = first; seed < first + seeds; ++seed) {
      if (seed % test.one_in != test.one_in - 1) continue;
      running = Text(test.name, ", seed ", seed);
      alarm(120);
      Random random(seed);
      test.run(random, test.size);
    }
  }
  running = "the fuzzers' reach";
  for (const auto& [name, seen] : outcomes) {
    std::printf("%-20s %7ld refused %7ld reported %7ld served\n", name.c_str(), seen.refused,
                seen.reported, seen.served);
    const bool reports = name != tbe::WriteRowsCall::kTarget;  // Its ids were checked before it.
    EXPECT(seeds < 1000 || (seen.refused > 0 && (seen.reported > 0) == reports && seen.served > 0),
           name);
  }
  std::printf("%s: ok\n", tbe::cpu::ActiveKernels().name);
}
