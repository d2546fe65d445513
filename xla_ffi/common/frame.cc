#include "xla_ffi/common/frame.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace tbe {
namespace {

std::string Show(Dtype dtype, std::span<const int64_t> shape) {
  static constexpr const char* kNames[] = {"int32",   "int64", "float32", "bfloat16",
                                           "float16", "uint8", "uint32",  "unsupported"};
  std::string text = Text(kNames[static_cast<int>(dtype)], "[");
  for (size_t i = 0; i < shape.size(); ++i) text += Text(i ? ", " : "", shape[i]);
  return text + "]";
}

Buffer Take(const std::vector<Buffer>& buffers, size_t& next, const char* name) {
  Require(next < buffers.size(), name, ": expected another buffer after ", next);
  Buffer buffer = buffers[next++];
  buffer.name = name;
  return buffer;
}

}  // namespace

int64_t Buffer::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

void* Buffer::Expect(Dtype expected, std::initializer_list<int64_t> expected_shape) const {
  if (dtype != expected || !std::ranges::equal(shape, expected_shape)) {
    throw std::invalid_argument(Text(name, ": expected ",
                                     Show(expected, {expected_shape.begin(), expected_shape.end()}),
                                     ", got ", Show(dtype, shape)));
  }
  return data;
}

const uint64_t* Buffer::ExpectKeys(int64_t count) const {
  Require(reinterpret_cast<uintptr_t>(data) % sizeof(uint64_t) == 0, name,
          ": expected an address that is a multiple of 8");
  return static_cast<const uint64_t*>(Expect(Dtype::kUint32, {count, 2}));
}

Frame::Frame(std::vector<Buffer> operands, std::vector<Buffer> results,
             std::span<const int64_t> spec)
    : operands_(std::move(operands)), results_(std::move(results)), spec_(spec) {}

Buffer Frame::Operand(const char* name) { return Take(operands_, next_operand_, name); }

Buffer Frame::Result(const char* name) { return Take(results_, next_result_, name); }

Buffer Frame::InPlace(const char* name) {
  const Buffer operand = Operand(name), result = Result(name);
  Require(operand.dtype == result.dtype && operand.element_bytes == result.element_bytes &&
              std::ranges::equal(operand.shape, result.shape),
          name, ": expected the result to have the operand's dtype and shape");
  if (operand.data != result.data && result.size() > 0)
    copies_.push_back({result.data, operand.data, result.size() * result.element_bytes});
  return result;
}

int64_t Frame::Integer(const char* name, int64_t low, int64_t high) {
  Require(next_integer_ < spec_.size(), name, ": missing from the spec");
  const int64_t value = spec_[next_integer_++];
  Require(low <= value && value <= high, name, ": expected ", low, " to ", high, ", got ", value);
  return value;
}

void Frame::Finish() const {
  Require(next_operand_ == operands_.size() && next_result_ == results_.size() &&
              next_integer_ == spec_.size(),
          "expected ", next_operand_, " operands, ", next_result_, " results and ", next_integer_,
          " integers, got ", operands_.size(), ", ", results_.size(), " and ", spec_.size());
}

}  // namespace tbe
