#include <bit>

#include "cuda/algorithms.h"
#include "cuda/row_groups.cuh"

namespace tbe::gpu {
namespace {

__device__ __forceinline__ const Feature& FeatureOfBag(const Layout& layout, const Batch& batch,
                                                       int64_t bag) {
  const Feature* const features = layout.features + batch.first_feature;
  return features[LastAtMost(batch.features, bag,
                             [&](int64_t f) { return features[f].first_bag; })];
}

// 1 over the count, for each bag of the batches that take a mean.
__global__ void FindScales(Scope scope, const BatchStart* starts, float* scales) {
  const Batch batch = scope.layout.batches[blockIdx.y];
  if (scope.BadOffsets() || batch.pooling != Pooling::kMean) return;
  ForEachItem(0, batch.bags, [&](int64_t bag) {
    const Table& table = scope.layout.tables[FeatureOfBag(scope.layout, batch, bag).table];
    scales[starts[blockIdx.y].bag + bag] =
        UnitScale(batch, table, batch.offsets[bag], batch.offsets[bag + 1]);
  });
}

// One thread for each id, so that long bags do not unbalance the work.
template <class Key>
__global__ void Expand(Scope scope, const BatchStart* starts, const int64_t* first_keys,
                       const float* scales, Pairs<Key> pairs, Source* sources) {
  const Layout& layout = scope.layout;
  const int b = blockIdx.y;
  const Batch batch = layout.batches[b];
  const int64_t used = scope.BadOffsets() ? 0 : batch.offsets[batch.bags];
  ForEachItem(0, batch.capacity, [&](int64_t i) {
    const int64_t entry = starts[b].id + i;
    pairs.keys[entry] = static_cast<Key>(first_keys[layout.table_count]);
    pairs.values[entry] = static_cast<uint32_t>(entry);
    if (i >= used) return;
    const Feature& feature = layout.features[batch.first_feature + FeatureOfId(layout, batch, i)];
    const int64_t id = batch.ids[i];
    if (!layout.tables[feature.table].Holds(id)) {
      if (batch.Rejects(id)) scope.Report(MakeFault(FaultKind::kId, b, i));
      return;
    }
    if (first_keys[feature.table] == first_keys[feature.table + 1]) return;
    pairs.keys[entry] = static_cast<Key>(first_keys[feature.table] + id);
    const auto start_of = [&](int64_t n) { return batch.offsets[feature.first_bag + n]; };
    const int64_t unit =
        batch.pooled() ? feature.first_bag + LastAtMost(feature.bags, i, start_of) : i;
    Source source;
    source.cotangent = batch.values + feature.ValueIndex(unit) * ElementBytes(batch.format);
    source.max_batch = batch.pooling == Pooling::kMax ? b : -1;
    if (batch.pooling == Pooling::kMax) {
      source.place = static_cast<int32_t>(i - batch.offsets[unit]);
    } else {
      source.scale =
          (batch.pooling == Pooling::kMean ? scales[starts[b].bag + unit] : 1.0f) * batch.Weight(i);
    }
    sources[entry] = source;
  });
}

// Puts the sources in sorted order, so that later kernels read them in sequence.
template <class Key>
__global__ void Arrange(Pairs<Key> sorted, const Source* unsorted, const int64_t* first_keys,
                        int32_t tables, int64_t count, RowKey* keys, Source* sources) {
  ForEachItem(0, count, [&](int64_t i) {
    const auto key = static_cast<int64_t>(sorted.keys[i]);
    const int64_t table = LastAtMost(tables + 1, key, [&](int64_t t) { return first_keys[t]; });
    keys[i] =
        table == tables ? kNoRow : static_cast<RowKey>(table) << 32 | (key - first_keys[table]);
    if (table < tables) sources[i] = unsorted[sorted.values[i]];
  });
}

template <class Key>
RowGroups Group(const Device& device, const Call& call, const Scope& scope, const GroupPlan& plan,
                const BatchStart* starts, const int64_t* first_keys) {
  const auto [count, bags] = plan.batch_starts.back();
  const int32_t batches = scope.layout.batch_count;
  int64_t most_ids = 0, most_mean_bags = 0;
  for (const Batch& batch : call.batches) {
    most_ids = std::max(most_ids, batch.capacity);
    if (batch.pooling == Pooling::kMean) most_mean_bags = std::max(most_mean_bags, batch.bags);
  }
  float* const scales = most_mean_bags > 0 ? device.Allocate<float>(bags) : nullptr;
  Launch(device, FindScales, Striding(device, most_mean_bags, batches), scope, starts, scales);

  const Pairs<Key> pairs{device.Allocate<Key>(count), device.Allocate<uint32_t>(count)};
  Source* const unsorted = device.Allocate<Source>(count);
  Launch(device, Expand<Key>, Striding(device, most_ids, batches), scope, starts, first_keys,
         scales, pairs, unsorted);
  const int bits = std::bit_width(static_cast<uint64_t>(plan.first_keys.back()) | 1);
  const Pairs<Key> sorted = SortPairs(device, pairs, static_cast<int32_t>(count), bits);

  RowKey* const keys = device.Allocate<RowKey>(count);
  Source* const sources = device.Allocate<Source>(count);
  Launch(device, Arrange<Key>, Striding(device, count), sorted, unsorted, first_keys,
         scope.layout.table_count, count, keys, sources);
  return {keys, sources, count};
}

}  // namespace

GroupPlan::GroupPlan(const Call& call, Call::Tables which) : batch_starts(1), first_keys(1) {
  for (const Batch& batch : call.batches) {
    batch_starts.push_back(
        {batch_starts.back().id + batch.capacity, batch_starts.back().bag + batch.bags});
  }
  for (const Table& table : call.tables) {
    first_keys.push_back(first_keys.back() + (Call::Includes(which, table) ? table.rows : 0));
  }
}

RowGroups GroupRows(const Device& device, const Call& call, const Scope& scope,
                    const GroupPlan& plan, const BatchStart* batch_starts,
                    const int64_t* first_keys) {
  if (plan.batch_starts.back().id == 0) return {};
  const auto group = plan.first_keys.back() <= UINT32_MAX ? Group<uint32_t> : Group<uint64_t>;
  return group(device, call, scope, plan, batch_starts, first_keys);
}

}  // namespace tbe::gpu
