// The one file that says what a store holds. Replacing it is a commit.
#pragma once

#include "xla_ffi/store/segment.h"

namespace tbe::store {

inline constexpr char kManifestName[] = "MANIFEST", kNextManifestName[] = "MANIFEST.next";

struct Manifest {
  std::string schema;  // The tables' description, which only Python reads.
  int32_t step = 0;
  std::vector<Segments> tables;  // Every segment has a live record.

  // Its files are marked to be kept, and are not looked at.
  static Manifest Read(const std::string& directory);
  // Writes and syncs a file, under a name that is not yet the manifest's.
  void Write(const std::string& path) const;

  void EachSegment(const std::function<void(const Segment&)>& fn) const;
  void KeepFiles(bool keep) const;
  // The same contents, in hard links with new names in another directory.
  Manifest LinkInto(const std::string& directory) const;
};

}  // namespace tbe::store
