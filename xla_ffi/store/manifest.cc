#include "xla_ffi/store/manifest.h"

#include <bit>
#include <cstring>
#include <string_view>
#include <unordered_set>

#include "xla_ffi/common/layout.h"
#include "xla_ffi/store/checksum.h"
#include "xla_ffi/store/error.h"
#include "xla_ffi/store/file.h"
#include "xla_ffi/store/index.h"

namespace tbe::store {
namespace {

constexpr std::string_view kMagic = "jax_tbe\n";
constexpr uint64_t kFormatVersion = 1;

class Parser {
 public:
  Parser(const std::string& path, std::string_view bytes) : path_(path), rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  std::string_view Bytes(uint64_t count) {
    if (count > rest_.size()) Damaged(path_, "it ends early");
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  uint64_t Word(uint64_t most = UINT64_MAX) {
    const auto word = tbe::Read<uint64_t>(Bytes(sizeof(uint64_t)).data());
    if (word > most) Damaged(path_, "expected a number up to ", most, ", got ", word);
    return word;
  }

  Segment NextSegment(const std::string& directory) {
    const uint64_t name = Word(), row_bytes = Word(16 * kMaxDim);
    if (!names_.insert(name).second) Damaged(path_, "it lists a segment twice");
    Segment segment{std::make_shared<Files>(directory, name, row_bytes, true)};
    segment.synced = segment.records = Word(kMostRecords);
    segment.keys_checksum = static_cast<uint32_t>(Word(UINT32_MAX));
    for (int64_t left = segment.records; left > 0; left -= 64) {
      segment.live_bits.push_back(Word(left < 64 ? (uint64_t{1} << left) - 1 : UINT64_MAX));
      segment.live += std::popcount(segment.live_bits.back());
    }
    if (segment.live == 0) Damaged(path_, "it lists an empty segment");
    return segment;
  }

 private:
  const std::string& path_;
  std::string_view rest_;
  std::unordered_set<uint64_t> names_;
};

}  // namespace

Manifest Manifest::Read(const std::string& directory) {
  const std::string path = directory + "/" + kManifestName;
  const File file(path, File::Mode::kRead);
  std::string bytes(std::min<int64_t>(file.Size(), kMagic.size()), '\0');
  file.Read(bytes.data(), bytes.size(), 0);
  if (bytes != kMagic) throw Error(Text(path, " is damaged, or is not a jax_tbe store's manifest"));
  bytes.resize(file.Size());
  file.Read(bytes.data(), bytes.size(), 0);

  Parser parser(path, bytes);
  parser.Bytes(kMagic.size());
  const uint64_t version = parser.Word(), checksum = parser.Word();
  const size_t body = kMagic.size() + 2 * sizeof(uint64_t);
  const bool sound = checksum == Checksum(Checksum(0, &version, sizeof version), &bytes[body],
                                          bytes.size() - body);
  if (version > kFormatVersion) {
    throw Error(Text(path, sound ? "" : " is damaged, or", " has format version ", version,
                     ", and this jax_tbe reads up to ", kFormatVersion, ". Upgrade jax_tbe"));
  }
  if (!sound) Damaged(path, "it fails its checksum");

  Manifest manifest;
  manifest.step = static_cast<int32_t>(parser.Word(INT32_MAX));
  manifest.schema = parser.Bytes(parser.Word());
  manifest.tables.resize(parser.Word(kMaxTables));
  for (Segments& segments : manifest.tables) {
    for (uint64_t left = parser.Word(1 << (kLocationBits - kRecordBits)); left > 0; --left)
      segments.push_back(parser.NextSegment(directory));
  }
  if (!parser.done()) Damaged(path, "it goes on past its last table");
  return manifest;
}

void Manifest::Write(const std::string& path) const {
  std::string bytes(kMagic);
  const auto add = [&](std::span<const uint64_t> words) {
    bytes.append(reinterpret_cast<const char*>(words.data()), words.size_bytes());
  };
  const auto word = [&](uint64_t value) { add({&value, 1}); };
  word(kFormatVersion);
  word(0);
  const size_t body = bytes.size();
  word(step);
  word(schema.size());
  bytes += schema;
  word(tables.size());
  for (const Segments& segments : tables) {
    word(segments.size());
    for (const Segment& segment : segments) {
      word(segment.files->name);
      word(segment.files->row_bytes);
      word(segment.records);
      word(segment.keys_checksum);
      add(segment.live_bits);
    }
  }
  tbe::Write<uint64_t>(&bytes[body - sizeof(uint64_t)],
                       Checksum(Checksum(0, &kFormatVersion, sizeof kFormatVersion), &bytes[body],
                                bytes.size() - body));
  const File file(path, File::Mode::kCreate);
  file.Write(bytes.data(), bytes.size(), 0);
  file.Sync();
}

void Manifest::EachSegment(const std::function<void(const Segment&)>& fn) const {
  for (const Segments& segments : tables) {
    for (const Segment& segment : segments) fn(segment);
  }
}

void Manifest::KeepFiles(bool keep) const {
  EachSegment([&](const Segment& segment) { segment.files->keep = keep; });
}

Manifest Manifest::LinkInto(const std::string& directory) const {
  Manifest linked = *this;
  for (Segments& segments : linked.tables) {
    for (Segment& segment : segments) {
      const std::vector<std::string> from = segment.files->paths();
      segment.files =
          std::make_shared<Files>(directory, RandomWord(), segment.files->row_bytes, false);
      for (size_t i = 0; i < from.size(); ++i) Link(from[i], segment.files->paths()[i]);
    }
  }
  return linked;
}

}  // namespace tbe::store
