// The bridge from XLA's FFI to a platform's kernels.
#pragma once

#include <nanobind/nanobind.h>

#include <new>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/common/calls.h"

namespace tbe {

namespace ffi = xla::ffi;

inline Buffer ToBuffer(ffi::AnyBuffer buffer) {
  const ffi::DataType type = buffer.element_type();
  const Dtype dtype = type == ffi::S32    ? Dtype::kInt32
                      : type == ffi::S64  ? Dtype::kInt64
                      : type == ffi::F32  ? Dtype::kFloat32
                      : type == ffi::BF16 ? Dtype::kBFloat16
                      : type == ffi::F16  ? Dtype::kFloat16
                      : type == ffi::U8   ? Dtype::kUint8
                      : type == ffi::U32  ? Dtype::kUint32
                                          : Dtype::kOther;
  return {buffer.untyped_data(),
          dtype,
          {buffer.dimensions().begin(), buffer.dimensions().size()},
          static_cast<int>(ffi::ByteWidth(type))};
}

inline Frame ToFrame(ffi::RemainingArgs args, ffi::RemainingRets rets,
                     ffi::Span<const int64_t> spec) {
  std::vector<Buffer> operands, results;
  operands.reserve(args.size());
  results.reserve(rets.size());
  for (size_t i = 0; i < args.size(); ++i)
    operands.push_back(ToBuffer(*args.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < rets.size(); ++i)
    results.push_back(ToBuffer(**rets.get<ffi::AnyBuffer>(i)));
  return {std::move(operands), std::move(results), {spec.begin(), spec.size()}};
}

// A `Platform` has Bind(binding), which asks XLA for the context that its kernels need,
// Make(copy, context...), and Run(call, context...) for each of Calls, except that a StoreCall goes
// to RunOnHost(frame, context...). No exception passes into XLA.
template <class Platform, class CallType>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* call_frame) {
  const auto run = [](ffi::RemainingArgs args, ffi::RemainingRets rets,
                      ffi::Span<const int64_t> spec, auto... context) -> ffi::Error {
    try {
      Frame frame = ToFrame(args, rets, spec);
      if constexpr (std::is_same_v<CallType, StoreCall>) {
        Platform::RunOnHost(frame, context...);
      } else {
        const CallType call(frame);
        frame.Finish();
        for (const Copy& copy : frame.copies()) Platform::Make(copy, context...);
        Platform::Run(call, context...);
      }
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(Text(CallType::kTarget, ": ", error.what()));
    } catch (const std::bad_alloc&) {
      return {ffi::ErrorCode::kResourceExhausted, Text(CallType::kTarget, ": out of memory")};
    } catch (const std::exception& error) {
      return ffi::Error::Internal(Text(CallType::kTarget, ": ", error.what()));
    }
  };
  static const auto* const handler =
      Platform::Bind(
          ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<ffi::Span<const int64_t>>("spec"))
          .To(run)
          .release();
  return handler->Call(call_frame);
}

// Target name to handler, for jax.ffi.register_ffi_target.
template <class Platform, class... CallTypes>
nanobind::dict Targets(TypeList<CallTypes...>) {
  nanobind::dict targets;
  ((targets[CallTypes::kTarget] =
        nanobind::capsule(reinterpret_cast<void*>(&Handle<Platform, CallTypes>))),
   ...);
  return targets;
}

}  // namespace tbe
