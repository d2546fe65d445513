// The tests. Each takes a seed, and starts on an empty disk. A seed fixes the calls that a test
// makes, but not the timing of the store's threads.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace tbe::store::test {

// How often each event of interest happened. Only for the main thread.
inline std::map<std::string, int64_t> tally;

// random_calls.cc.
void TestCalls(uint64_t seed);
void TestCrashes(uint64_t seed);
void TestErrors(uint64_t seed);

// many_threads.cc.
void TestThreads(uint64_t seed);

// damage.cc.
void TestDamage(uint64_t seed);

// examples.cc.
void TestChecksums(uint64_t seed);
void TestRefusals(uint64_t seed);
void TestHalfDeletedSnapshot(uint64_t seed);
void TestEachFailure(uint64_t seed);
void TestRestoreWhileReclaiming(uint64_t seed);
void TestSettleBesideWriters(uint64_t seed);
void TestFork(uint64_t seed);
void TestLargeTable(uint64_t seed);

}  // namespace tbe::store::test
