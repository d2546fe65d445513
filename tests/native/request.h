// Calls to the handlers as XLA makes them, with each buffer in a heap block of its own.
#pragma once

#include <string>
#include <vector>

#include "tests/store_engine/expect.h"
#include "xla_ffi/common/calls.h"

namespace tbe::test {

using store::test::Failed;
using store::test::Random;
using Integers = std::vector<int64_t>;

struct Array {
  Array() = default;
  Array(Dtype dtype, Integers shape);  // Of zeros.
  template <class T>
  static Array Of(Dtype dtype, const std::vector<T>& values) {
    Array array(dtype, {std::ssize(values)});
    for (size_t i = 0; i < values.size(); ++i) array.Set(i, values[i]);
    return array;
  }
  static Array Uniform(Random& random, Dtype dtype, Integers shape, double low, double high);

  int element_bytes() const;
  int64_t size() const { return bytes.size() / element_bytes(); }
  bool is_float() const;
  double operator[](int64_t i) const;
  void Set(int64_t i, double value);
  void Set(int64_t i, int64_t value);
  bool operator==(const Array&) const = default;

  Dtype dtype = Dtype::kOther;
  Integers shape;
  std::vector<char> bytes;
  int over = -1;  // For a result: the operand whose memory it takes, if they are alike.
};

// The value of a float of any width, worked out without the kernels' codecs. All finite.
double SmallFloat(uint32_t bits, int exponent_bits, int fraction_bits);

struct Request {
  std::string target;
  Integers spec;
  std::vector<Array> operands, results;

  void Add(std::initializer_list<int64_t> integers) { spec.insert(spec.end(), integers); }
  // Fills in the results, whose bytes start as `dirt`, and returns the fault in the status. Throws
  // what a handler would turn into an XLA error. Fails the test if an operand is written to.
  // Unless `aliased`, in-place results get memory of their own.
  Fault Run(char dirt = 0x7b, bool aliased = true);
};

}  // namespace tbe::test
