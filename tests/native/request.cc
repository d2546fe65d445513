#include "tests/native/request.h"

#include <algorithm>
#include <memory>

#include "xla_ffi/common/fault_log.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/store/calls.h"
#include "xla_ffi/store/store.h"

namespace tbe::test {
namespace {

using Block = std::unique_ptr<char, decltype(&std::free)>;

// Null if empty. Large ones start on a cache line, as the kernels' streaming stores need.
Block Allocate(size_t bytes) {
  void* data = nullptr;
  if (bytes > 0) EXPECT(posix_memalign(&data, bytes < 4096 ? 16 : 64, bytes) == 0);
  return {static_cast<char*>(data), std::free};
}

// As Handle in common/handlers.h.
template <class CallType>
void Handle(Frame& frame, Fault& fault) {
  if constexpr (std::is_same_v<CallType, StoreCall>) {
    store::Serve(frame, store::OwnThreads());
  } else {
    const CallType call(frame);
    frame.Finish();
    for (const Copy& copy : frame.copies()) std::memcpy(copy.to, copy.from, copy.bytes);
    fault = Explain(cpu::Execute(call, store::OwnThreads()), call.layout(), call.move);
    Write(call.status, fault);
    EXPECT(!Describe(fault).empty());
  }
}

}  // namespace

double SmallFloat(uint32_t bits, int exponent_bits, int fraction_bits) {
  const int fraction = bits % (1 << fraction_bits);
  const int exponent = (bits >> fraction_bits) % (1 << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                 std::max(exponent, 1) - bias - fraction_bits);
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

Array::Array(Dtype dtype, Integers shape) : dtype(dtype), shape(std::move(shape)) {
  bytes.resize(Buffer{nullptr, dtype, this->shape, 0}.size() * element_bytes());
}

Array Array::Uniform(Random& random, Dtype dtype, Integers shape, double low, double high) {
  Array array(dtype, std::move(shape));
  for (int64_t i = 0, size = array.size(); i < size; ++i)
    array.Set(i, low + (high - low) * 0x1p-64 * random.Word());
  return array;
}

int Array::element_bytes() const {
  static constexpr int kBytes[] = {4, 8, 4, 2, 2, 1, 4, 16};
  return kBytes[static_cast<int>(dtype)];
}

bool Array::is_float() const {
  return dtype == Dtype::kFloat32 || dtype == Dtype::kBFloat16 || dtype == Dtype::kFloat16;
}

double Array::operator[](int64_t i) const {
  const char* const at = &bytes[i * element_bytes()];
  if (dtype == Dtype::kFloat32) return Read<float>(at);
  if (dtype == Dtype::kBFloat16) return SmallFloat(Read<uint16_t>(at), 8, 7);
  if (dtype == Dtype::kFloat16) return SmallFloat(Read<uint16_t>(at), 5, 10);
  return dtype == Dtype::kInt64   ? Read<int64_t>(at)
         : dtype == Dtype::kInt32 ? Read<int32_t>(at)
                                  : Read<uint8_t>(at);
}

void Array::Set(int64_t i, double value) {
  if (!is_float()) return Set(i, static_cast<int64_t>(value));
  if (dtype == Dtype::kFloat32) Store<Float32, 1>(bytes.data(), i, value);
  if (dtype == Dtype::kBFloat16) Store<BFloat16, 1>(bytes.data(), i, value);
  if (dtype == Dtype::kFloat16) Store<Float16, 1>(bytes.data(), i, value);
}

void Array::Set(int64_t i, int64_t value) {
  if (is_float()) return Set(i, static_cast<double>(value));
  std::memcpy(&bytes[i * element_bytes()], &value, std::min(element_bytes(), 8));
}

Fault Request::Run(char dirt, bool aliased) {
  std::vector<Block> blocks;
  std::vector<Buffer> in, out;
  std::vector<bool> given_up(operands.size());
  for (const Array& array : operands) {
    char* const data = blocks.emplace_back(Allocate(array.bytes.size())).get();
    std::ranges::copy(array.bytes, data);
    in.push_back({data, array.dtype, array.shape, array.element_bytes()});
  }
  for (const Array& array : results) {
    const size_t over = array.over;
    if (aliased && over < in.size() && in[over].dtype == array.dtype &&
        operands[over].shape == array.shape && !given_up[over]) {
      given_up[over] = true;
      out.push_back(in[over]);
    } else {
      char* const data = blocks.emplace_back(Allocate(array.bytes.size())).get();
      std::fill_n(data, array.bytes.size(), dirt);
      out.push_back({data, array.dtype, array.shape, array.element_bytes()});
    }
  }
  const Integers exact_spec = spec;  // With no spare capacity to read into.
  Frame frame(in, out, exact_spec);
  Fault fault{};
  [&]<class... CallTypes>(TypeList<CallTypes...>) {
    EXPECT(((target == CallTypes::kTarget && (Handle<CallTypes>(frame, fault), true)) || ...));
  }(CpuCalls{});
  for (size_t i = 0; i < in.size(); ++i) {
    const auto& before = operands[i].bytes;
    EXPECT(given_up[i] || std::equal(before.begin(), before.end(), static_cast<char*>(in[i].data)),
           "operand ", i, " changed");
  }
  for (size_t i = 0; i < out.size(); ++i)
    std::copy_n(static_cast<char*>(out[i].data), results[i].bytes.size(), results[i].bytes.data());
  return fault;
}

}  // namespace tbe::test
