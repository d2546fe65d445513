// The call that copies segments. Threads are assigned by output, so segment sizes do not matter.
#include "cuda/fragments.cuh"
#include "cuda/ops.h"
#include "cuda/scope.cuh"

namespace tbe::gpu {
namespace {

constexpr int kWordsPerThread = 8;

__global__ void CheckSegments(Scope scope, Move move) {
  ForEachItem(0, move.ruler.count, [&](int64_t i) {
    if (!move.ruler.IsValid(i)) scope.Report(MakeFault(move.ruler.name, i));
  });
  ForEachItem(0, move.ads.present ? 0 : move.segment_count, [&](int64_t s) {
    if (!move.SegmentIsValid(s)) scope.Report(MakeFault(MoveFault::kSegment, s));
  });
}

// They are valid if the ruler is.
__global__ void MakeAdSegments(Scope scope, Move move, Segment* segments) {
  if (scope.Spoilt()) return;
  ForEachItem(0, move.segment_count + 1, [&](int64_t s) {
    segments[s] = move.ads.SegmentOf(move.ruler, s / move.ruler.count, s % move.ruler.count);
  });
}

// `earlier` is a copy of the fault, so that this kernel's own reports do not stop its threads.
__global__ void CheckBags(Scope scope, Move move, const FaultKey* earlier) {
  if (*earlier != kNoFault) return;
  ForEachItem(0, move.out_units, [&](int64_t bag) {
    if (const FaultKey fault = CheckBag(move, move.SegmentOfUnit(bag), bag); fault != kNoFault)
      scope.Report(fault);
  });
}

__global__ void CopyFault(Scope scope, FaultKey* copy) {
  if (ThreadNumber() == 0) *copy = *scope.fault;
}

template <class Word>
__device__ __forceinline__ Word Pattern(const char* element, int element_bytes, int64_t word) {
  Fragment<char, sizeof(Word)> bytes;
#pragma unroll
  for (unsigned i = 0; i < sizeof(Word); ++i)
    bytes[i] = element[(word * sizeof(Word) + i) & (element_bytes - 1)];
  return BitCast<Word>(bytes);
}

// A warp copies consecutive words, and a thread searches again only when it leaves its run.
template <class Word>
__global__ void CopyRows(Scope scope, Move move) {
  const int64_t per_row = move.row_bytes / sizeof(Word), words = move.out_rows * per_row;
  const int64_t first = (ThreadNumber() - Lane()) * kWordsPerThread + Lane();
  const int64_t last = Min<int64_t>(first + kWarp * kWordsPerThread, words);
  Word* const out = reinterpret_cast<Word*>(move.out);
  int64_t i = first;
  for (; scope.Spoilt() && i < last; i += kWarp) {
    out[i] = Pattern<Word>(move.fills + move.element_bytes, move.element_bytes, i);
  }
  while (i < last) {
    const Run run(move, move.SegmentOfRow(i / per_row));
    const Word* const source = reinterpret_cast<const Word*>(move.data) + run.source * per_row;
    const int64_t period = run.count * per_row, stop = Min(last, run.end * per_row);
    for (; i < stop; i += kWarp) {
      const int64_t into = i - run.target * per_row;
      out[i] = period == 0 ? Pattern<Word>(move.fills, move.element_bytes, i)
                           : source[into < period ? into : into % period];
    }
  }
}

}  // namespace

void Execute(const MoveCall& call, const Device& device) {
  Move move = call.move;
  const Scope scope = std::get<Scope>(Begin(device, call));
  Launch(device, CheckSegments, Striding(device, std::max(move.ruler.count, move.segment_count)),
         scope, move);
  if (move.ads.present) {
    Segment* const segments = device.Allocate<Segment>(move.segment_count + 1);
    Launch(device, MakeAdSegments, Striding(device, move.segment_count + 1), scope, move, segments);
    move.segments = segments;
  }
  if (move.jagged) {
    FaultKey* const earlier = device.Allocate<FaultKey>(1);
    Launch(device, CopyFault, {1}, scope, earlier);
    Launch(device, CheckBags, Striding(device, move.out_units), scope, move, earlier);
  }
  const auto copy = [&](auto word) {
    constexpr int kBytes = sizeof(word);
    if (move.row_bytes % kBytes != 0 || !IsAligned(move.data, kBytes) ||
        !IsAligned(move.out, kBytes))
      return false;
    const int64_t warps = CeilDiv(move.out_rows * move.row_bytes / kBytes, kWarp * kWordsPerThread);
    Launch(device, CopyRows<decltype(word)>, {warps * kWarp}, scope, move);
    return true;
  };
  if (!copy(uint4{}) && !copy(uint2{}) && !copy(uint32_t{}) && !copy(uint16_t{})) copy(uint8_t{});
  Finish(device, call, scope);
}

}  // namespace tbe::gpu
