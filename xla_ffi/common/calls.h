// Each target's arguments, with every shape and dtype checked. Constructors throw on a mismatch.
// Values are not read here, since they may live on a GPU.
#pragma once

#include <vector>

#include "xla_ffi/common/fault.h"
#include "xla_ffi/common/frame.h"
#include "xla_ffi/common/layout.h"

namespace tbe {

struct Call {
  std::vector<Table> tables;
  std::vector<Batch> batches;
  std::vector<Feature> features;
  bool any_winners = false;  // Whether a cotangent is of a max-pooled batch.
  Move move{};               // Empty except in a MoveCall.
  void* status;              // Room for a Fault.
  bool record;  // Whether a fault also goes to RecordFault. An eager call raises it instead.

  Layout layout() const;

  // Which tables' gradients a backward pass sums. It checks the ids of all.
  enum class Tables { kAll, kWithData };
  static bool Includes(Tables which, const Table& table) {
    return which == Tables::kAll || table.data;
  }

 protected:
  enum class Values { kNone, kOutput, kCotangent };
  explicit Call(Frame& frame);  // With no tables or batches.
  Call(Frame& frame, Values values);
};

struct LookupCall : Call {
  static constexpr const char* kTarget = "jax_tbe_lookup";
  explicit LookupCall(Frame& frame);
};

// The gradient of the per-id weights.
struct WeightGradCall : Call {
  static constexpr const char* kTarget = "jax_tbe_weight_grad";
  explicit WeightGradCall(Frame& frame);
  float* weight_grad;
};

// Table-shaped gradients, written through `tables`. Those with null data were not asked for.
struct DenseGradCall : Call {
  static constexpr const char* kTarget = "jax_tbe_dense_grad";
  explicit DenseGradCall(Frame& frame);
};

// The 2-norm of a sparse gradient.
struct NormCall : Call {
  static constexpr const char* kTarget = "jax_tbe_norm";
  explicit NormCall(Frame& frame);
  float* norm;
};

// Room for one table's distinct rows, ascending and padded with -1, and their gradients.
struct CompactRows {
  int32_t* ids;
  float* values;
  int64_t capacity;
};

struct CompactCall : Call {
  static constexpr const char* kTarget = "jax_tbe_compact";
  explicit CompactCall(Frame& frame);
  std::vector<CompactRows> rows;  // One a table. Their arrays follow each other in memory.
  int64_t id_count = 0, value_count = 0;
};

// One optimizer step, in place. Frozen tables have null data.
struct UpdateCall : Call {
  static constexpr const char* kTarget = "jax_tbe_update";
  explicit UpdateCall(Frame& frame);
  std::vector<Training> training;  // One a table.
  const Settings* settings;
  int32_t settings_count;
  const int32_t* count;
  int32_t* next_count;
};

// Float rows to quantized ones.
struct QuantizeCall : Call {
  static constexpr const char* kTarget = "jax_tbe_quantize";
  explicit QuantizeCall(Frame& frame);
  Table from{}, to{};
  bool half_scales;
  const int32_t* first_row;  // The number that a fault gives to row 0.
};

// Each id's stored row in one table, or -1. Unspecified if there is a fault.
struct FindRowsCall : Call {
  static constexpr const char* kTarget = "jax_tbe_find_rows";
  explicit FindRowsCall(Frame& frame);
  int32_t* rows;
};

// Replaces rows of an array of any type, in place and in order. Rows outside it are passed over.
struct WriteRowsCall : Call {
  static constexpr const char* kTarget = "jax_tbe_write_rows";
  explicit WriteRowsCall(Frame& frame);
  Table table{};
  const int32_t* rows;
  const char* values;
  int64_t count;
};

struct MoveCall : Call {
  static constexpr const char* kTarget = "jax_tbe_move";
  explicit MoveCall(Frame& frame);
};

// Reports the fault in another call's status, which Python may have renumbered.
struct ReportCall : Call {
  static constexpr const char* kTarget = "jax_tbe_report";
  explicit ReportCall(Frame& frame);
  const int32_t* words;
};

// Any call to an SSD store. It always runs on the CPU, where xla_ffi/store/calls.cc reads it.
struct StoreCall {
  static constexpr const char* kTarget = "jax_tbe_store";
};
// How another platform's module reaches that code, with a frame in the CPU's memory.
using HostEntry = void (*)(Frame&);

template <class... More>
using CallsAnd =
    TypeList<LookupCall, WeightGradCall, DenseGradCall, NormCall, CompactCall, UpdateCall,
             QuantizeCall, FindRowsCall, MoveCall, ReportCall, StoreCall, More...>;
using Calls = CallsAnd<>;  // Those of every platform.
using CpuCalls = CallsAnd<WriteRowsCall>;

}  // namespace tbe
