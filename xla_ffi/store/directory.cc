#include "xla_ffi/store/directory.h"

#include <algorithm>
#include <cerrno>
#include <unordered_set>

#include "xla_ffi/store/error.h"

namespace tbe::store {
namespace {

constexpr char kSnapshots[] = "snapshots";
constexpr char kUnfinished[] = ".unfinished";  // A snapshot that is being made or deleted.

std::vector<std::string> Names(const std::string& path) {
  return ListDirectory(path).value_or(std::vector<std::string>());
}

void SyncDirectory(const std::string& path) { File(path, File::Mode::kRead).Sync(); }

}  // namespace

bool Directory::HoldsStore(const std::string& path) {
  std::vector<std::string> names = Names(path);
  if (std::ranges::count(names, kManifestName)) return true;
  if (std::ranges::any_of(names, Files::IsNamedLike))
    throw Error(Text(path, "/", kManifestName, " is missing. Restore a snapshot or a backup"),
                ENOENT);
  std::erase(names, kNextManifestName);
  std::erase(names, "lost+found");
  if (names.empty()) return false;
  throw Error(Text("path: expected a jax_tbe store or an empty directory, got ", path,
                   ", which holds ", std::ranges::min(names)),
              ENOTEMPTY);
}

Directory::Directory(const std::string& path, bool read_only, const Manifest& empty) : path_(path) {
  if (!read_only) MakeDirectory(path);
  if (!handle_.emplace(path, File::Mode::kRead).TryLock(read_only)) {
    throw Error(Text(path, " is in use by another Store, in this process or another. A store has ",
                     "one writer or any number of readers; its snapshots can always be read"),
                EBUSY);
  }
  if (!HoldsStore(path)) {
    if (read_only)
      throw Error(Text("path: expected a jax_tbe store, got the empty ", path), ENOENT);
    Prepare(empty);
    Publish(empty);
  }
  committed_ = Manifest::Read(path);
  if (read_only) return;
  // A killed writer may have left its last rename unsynced. Nothing may be removed until it lasts.
  handle_->Sync();
  if (ListDirectory(SnapshotPath(""))) SyncDirectory(SnapshotPath(""));
  try {
    SyncDirectory(path + "/..");
  } catch (const Error& error) {
    if (error.code != EACCES) throw;  // A store may lie in a directory that its user cannot list.
  }
}

void Directory::Sweep() {
  std::unordered_set<std::string> used;
  committed_.EachSegment([&](const Segment& segment) {
    for (const std::string& file : segment.files->paths()) used.insert(file);
  });
  for (const std::string& name : Names(path_)) {
    const std::string file = path_ + "/" + name;
    if (name == kNextManifestName || (Files::IsNamedLike(name) && !used.contains(file)))
      Remove(file);
  }
  RemoveUnfinished();
}

void Directory::RemoveUnfinished() {
  const std::string unfinished = SnapshotPath(kUnfinished);
  if (!ListDirectory(unfinished)) return;
  SyncDirectory(SnapshotPath(""));  // Or a power cut could give the emptied one its old name back.
  Remove(unfinished);
}

void Directory::Prepare(const Manifest& manifest) {
  manifest.Write(path_ + "/" + kNextManifestName);
}

Manifest Directory::Publish(Manifest manifest) {
  manifest.KeepFiles(true);
  handle_->Sync();  // The names of new segments must last if the rename does.
  Rename(path_ + "/" + kNextManifestName, path_ + "/" + kManifestName);
  handle_->Sync();
  std::swap(manifest, committed_);
  manifest.KeepFiles(false);
  committed_.KeepFiles(true);
  return manifest;
}

std::string Directory::SnapshotPath(const std::string& name) const {
  return path_ + "/" + kSnapshots + "/" + name;  // Short of memory, Text would cut it short.
}

std::vector<std::string> Directory::Snapshots() const {
  std::vector<std::string> names = Names(SnapshotPath(""));
  std::erase_if(names, [](const std::string& name) { return name[0] == '.'; });
  std::ranges::sort(names);
  return names;
}

void Directory::ExpectSnapshot(const std::string& name, bool exists) const {
  Require(!name.empty() && name.size() <= 255 && name[0] != '.' &&
              name.find_first_of(std::string("/\0", 2)) == name.npos,
          "name: expected 1 to 255 bytes with no '/' and no leading '.', got '", name, "'");
  const std::vector<std::string> names = Snapshots();
  if (std::ranges::binary_search(names, name) == exists) return;
  std::string list;
  for (const std::string& other : names) list += Text(list.empty() ? "'" : ", '", other, "'");
  throw std::invalid_argument(Text("name: expected ", exists ? "one" : "none",
                                   " of this store's snapshots, [", list, "], got '", name, "'"));
}

void Directory::SaveSnapshot(const std::string& name) {
  const std::string unfinished = SnapshotPath(kUnfinished);
  MakeDirectory(SnapshotPath(""));
  handle_->Sync();
  RemoveUnfinished();
  MakeDirectory(unfinished);
  const Manifest linked = committed_.LinkInto(unfinished);
  linked.Write(unfinished + "/" + kManifestName);
  SyncDirectory(unfinished);
  Rename(unfinished, SnapshotPath(name));
  linked.KeepFiles(true);
  SyncDirectory(SnapshotPath(""));
}

Manifest Directory::ReadSnapshot(const std::string& name) const {
  ExpectSnapshot(name, true);
  Manifest manifest = Manifest::Read(SnapshotPath(name));
  if (manifest.schema != committed_.schema || manifest.tables.size() != committed_.tables.size())
    throw Error(Text(SnapshotPath(name), " is a snapshot of other tables than this store's"));
  return manifest;
}

void Directory::DeleteSnapshot(const std::string& name) {
  ExpectSnapshot(name, true);
  RemoveUnfinished();
  File snapshot(SnapshotPath(name), File::Mode::kRead);
  if (!snapshot.TryLock(false))
    throw Error(Text(SnapshotPath(name), " is open in another Store"), EBUSY);
  Rename(SnapshotPath(name), SnapshotPath(kUnfinished));
  RemoveUnfinished();
}

}  // namespace tbe::store
