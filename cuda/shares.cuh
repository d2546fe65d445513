// How the kernels that read table rows share a call's features between warps.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "cuda/fragments.cuh"
#include "cuda/scope.cuh"

namespace tbe::gpu {

// The warps of one launch that work on one feature.
struct Share {
  int64_t first_warp, warps;
  int32_t feature;
};

struct Shares {
  const Share* list;
  int32_t count;
};

// Tables of one format that can be read `width` elements at a time share one launch, whatever
// their dims.
struct SharedLaunch {
  Format format;
  int width;
  int32_t first_share, shares;
  int64_t warps;
};

struct SharePlan {
  SharePlan(const Device& device, const Call& call) {
    // A team should see about this many ids, to pay for finding its place.
    constexpr int64_t kIdsPerTeam = 16;
    const Batch& batch = call.batches[0];
    const auto units_of = [&](const Feature& feature) {
      return batch.pooled() ? feature.bags : CeilDiv(batch.capacity, batch.features);
    };
    const auto team_of = [](const Table& table) { return Team(table.dim / WidthOf(table)); };
    std::map<std::pair<Format, int>, std::vector<int32_t>> kinds;
    int64_t threads = 0;
    for (int32_t f = 0; f < batch.features; ++f) {
      const Table& table = call.tables[call.features[f].table];
      if (units_of(call.features[f]) == 0) continue;
      kinds[{table.format, WidthOf(table)}].push_back(f);
      threads += units_of(call.features[f]) * team_of(table).size();
    }
    const int64_t ids_per_unit =
        batch.pooled() ? batch.capacity / std::max<int64_t>(batch.bags, 1) : 1;
    const int64_t units_per_team =
        std::max<int64_t>(std::min(kIdsPerTeam / std::max<int64_t>(ids_per_unit, 1),
                                   threads / device.resident_threads()),
                          1);
    for (const auto& [kind, features] : kinds) {
      SharedLaunch launch{kind.first, kind.second, static_cast<int32_t>(shares.size()),
                          static_cast<int32_t>(features.size()), 0};
      for (const int32_t f : features) {
        const Feature& feature = call.features[f];
        const int teams = team_of(call.tables[feature.table]).per_warp();
        shares.push_back({launch.warps, CeilDiv(units_of(feature), units_per_team * teams), f});
        launch.warps += shares.back().warps;
      }
      launches.push_back(launch);
    }
  }

  // The most columns that every aligned load of the table's rows can take.
  static int WidthOf(const Table& table) {
    const int widest =
        VisitRowFormat(table.format, [](auto codec) { return WidestPart<decltype(codec)>(); });
    for (int width = widest; width >= 4; width /= 2) {
      const bool aligned =
          IsQuantized(table.format) || IsAligned(table.data, width * ElementBytes(table.format));
      if (table.dim % width == 0 && aligned) return width;
    }
    return 1;
  }

  // Calls fn(codec, integral_constant<width>, grid, shares) for each launch.
  template <class Fn>
  void Each(const Share* uploaded, Fn&& fn) const {
    for (const SharedLaunch& launch : launches) {
      VisitRowFormat(launch.format, [&](auto codec) {
        constexpr int kWidest = WidestPart<decltype(codec)>();
        const Grid grid{launch.warps * kWarp};
        const Shares own{uploaded + launch.first_share, launch.shares};
        if (launch.width == 1) return fn(codec, std::integral_constant<int, 1>{}, grid, own);
        if (launch.width == 4) return fn(codec, std::integral_constant<int, 4>{}, grid, own);
        return fn(codec, std::integral_constant<int, kWidest>{}, grid, own);
      });
    }
  }

  std::vector<Share> shares;
  std::vector<SharedLaunch> launches;
};

// The consecutive units that this thread's team works on. There may be none.
struct Assignment {
  Feature feature;
  Table table;
  Team team;
  uint32_t begin, end;

  // Table::Find, which leaves a pruned table's map in memory and out of registers.
  __device__ __forceinline__ int32_t Find(const Scope& scope, int64_t id) const {
    if (table.pruned()) return static_cast<int32_t>(scope.layout.tables[feature.table].Find(id));
    return static_cast<int32_t>(table.Holds(id) ? id : Table::kOutside);
  }
};

// Without pooling, only the GPU knows how many units a feature has, so they are divided here.
template <int V>
__device__ __forceinline__ Assignment Assign(const Scope& scope, const Batch& batch,
                                             Shares shares) {
  const int64_t warp = ThreadNumber() / kWarp;
  const Share share = shares.list[LastAtMost(shares.count, warp,
                                             [&](int64_t i) { return shares.list[i].first_warp; })];
  const Feature feature = scope.layout.features[share.feature];
  const Table table = scope.layout.tables[feature.table];
  const Team team(table.dim / V);
  const int64_t first = batch.FirstUnit(feature.first_bag),
                last = batch.FirstUnit(feature.end_bag());
  const auto teams = static_cast<uint32_t>(share.warps * team.per_warp());
  const auto units = static_cast<uint32_t>(last - first);
  const int64_t each = units / teams + (units % teams != 0);
  const int64_t begin =
      first + ((warp - share.first_warp) * team.per_warp() + team.number()) * each;
  return {feature, table, team, static_cast<uint32_t>(Min(begin, last)),
          static_cast<uint32_t>(Min(begin + each, last))};
}

}  // namespace tbe::gpu
