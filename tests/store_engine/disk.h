// Controls the file system in memory that disk.cc puts behind xla_ffi/store/file.h.
//
// It promises no more than POSIX does. A power cut loses, keeps or tears each write that its file's
// sync has not covered, and loses or keeps each change that its directory's sync has not, all
// independently. A failed sync of a file gives up on those writes for good, as Linux may.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace tbe::store::test::disk {

struct Faults {
  // The calls that count towards a stop. kRenamed is whichever call follows a rename.
  enum class Kind { kAny, kChange, kSync, kRenamed };

  // The process stops at this call, from 1. From then on every call fails and changes nothing.
  int64_t stop_at = 0;
  Kind counted = Kind::kAny;
  int64_t free_bytes = INT64_MAX;
  // One call in so many fails, if not 0. `others` are opens, links, renames, listings and removals.
  int64_t reads = 0, syncs = 0, others = 0;
  int64_t no_memory_at = 0;  // See memory.h.
  bool goes_on = false;      // Whether the call at `stop_at` only fails.
  bool slow_background =
      false;  // Other threads than the one that called Format sleep in each call.
};

// Starts again with only an empty "/".
void Format(uint64_t seed);
void Inject(const Faults& faults);
int64_t Injected();  // Failures so far.

void Stop();
bool Stopped();
bool StoppedInBackground();  // By another thread than the one that called Format.
// Ends a stop, with no file open. After a kill, what was not synced is still there, and at risk.
void Restart(bool power_cut);

// Planted faults, which the tests must notice.
enum class Skipped { kNothing, kFileSyncs, kDirectorySyncs };
void Skip(Skipped skipped);

// The files under "/", by path.
using Image = std::map<std::string, std::string>;
Image Save();
void Load(const Image& image);
// Of the files right inside a directory.
int64_t BytesIn(const std::string& directory);

}  // namespace tbe::store::test::disk
