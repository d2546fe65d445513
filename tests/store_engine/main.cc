// Usage: PROGRAM FIRST_SEED SEEDS TEST...
#include <unistd.h>

#include <csignal>

#include "tests/store_engine/disk.h"
#include "tests/store_engine/expect.h"
#include "tests/store_engine/tests.h"

int main(int count, char** arguments) {
  using namespace tbe::store::test;
  const std::map<std::string, void (*)(uint64_t)> tests = {
      {"calls", TestCalls},
      {"crashes", TestCrashes},
      {"errors", TestErrors},
      {"threads", TestThreads},
      {"damage", TestDamage},
      {"checksums", TestChecksums},
      {"refusals", TestRefusals},
      {"half_deleted", TestHalfDeletedSnapshot},
      {"each_failure", TestEachFailure},
      {"restore", TestRestoreWhileReclaiming},
      {"settle", TestSettleBesideWriters},
      {"fork", TestFork},
      {"large", TestLargeTable},
      // These two must fail.
      {"no_file_syncs",
       [](uint64_t seed) { disk::Skip(disk::Skipped::kFileSyncs), TestCrashes(seed); }},
      {"no_directory_syncs",
       [](uint64_t seed) { disk::Skip(disk::Skipped::kDirectorySyncs), TestCrashes(seed); }}};

  if (count < 4) Failed(__FILE__, __LINE__, "expected a first seed, a number of seeds and tests");
  const uint64_t first = std::stoull(arguments[1]), seeds = std::stoull(arguments[2]);
  std::signal(SIGALRM, [](int) {
    [[maybe_unused]] const auto written = write(STDERR_FILENO, running.data(), running.size());
    std::signal(SIGALRM, SIG_DFL);
    std::raise(SIGALRM);
  });
  for (int i = 3; i < count; ++i) {
    for (uint64_t seed = first; seed < first + seeds; ++seed) {
      running = tbe::Text(arguments[i], ", seed ", seed);
      alarm(120);  // Ends a test that hangs.
      disk::Format(seed);
      tests.at(arguments[i])(seed);
    }
    std::printf("%s: ok\n", arguments[i]);
    std::fflush(stdout);
  }
  for (const auto& [event, times] : tally) std::printf("%8ld %s\n", times, event.c_str());
}
