// What XLA hands to a handler, read in order and checked as it is read.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "xla_ffi/common/text.h"

namespace tbe {

enum class Dtype { kInt32, kInt64, kFloat32, kBFloat16, kFloat16, kUint8, kUint32, kOther };

struct Buffer {
  void* data;
  Dtype dtype;
  std::span<const int64_t> shape;
  int element_bytes;  // 0 for types smaller than a byte.
  const char* name = "";

  int64_t size() const;
  // The buffer's memory, once it is seen to have this dtype and shape.
  void* Expect(Dtype expected, std::initializer_list<int64_t> expected_shape) const;
  // Likewise for 64-bit keys, which travel as pairs of words.
  const uint64_t* ExpectKeys(int64_t count) const;
};

struct Copy {
  void* to;
  const void* from;
  int64_t bytes;
};

// Every target takes a list of buffers, returns another, and has one attribute, `spec`: the
// integers that say what the buffers are. jax_tbe/_ops.py writes them.
class Frame {
 public:
  Frame(std::vector<Buffer> operands, std::vector<Buffer> results, std::span<const int64_t> spec);

  Buffer Operand(const char* name);
  Buffer Result(const char* name);
  // The next result, which starts as the next operand. XLA lays one over the other, except that on
  // a GPU it may pass slices of two arrays, as in a loop. Such a pair is added to copies().
  Buffer InPlace(const char* name);
  // The next integer of the spec, which must lie in [low, high].
  int64_t Integer(const char* name, int64_t low, int64_t high);
  bool Flag(const char* name) { return Integer(name, 0, 1) != 0; }
  // Checks that nothing is left over.
  void Finish() const;

  // What the platform must copy before it runs the call.
  std::span<const Copy> copies() const { return copies_; }

  // All of the buffers, for moving them to other memory before any is read.
  std::span<Buffer> operands() { return operands_; }
  std::span<Buffer> results() { return results_; }

 private:
  std::vector<Buffer> operands_, results_;
  std::vector<Copy> copies_;
  std::span<const int64_t> spec_;
  size_t next_operand_ = 0, next_result_ = 0, next_integer_ = 0;
};

}  // namespace tbe
