// The loop behind the benchmark's roofline.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/roofline/traffic.cc"
#include <hwy/foreach_target.h>

#include "cpu/roofline/traffic.h"
#include "cpu/simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Bytes ahead that are prefetched.
constexpr std::int64_t kAhead = 2048;

template <bool kStream, bool kPrefetch>
HWY_NOINLINE void move_as(std::span<const Traffic> inputs, std::span<const Traffic> outputs,
                          std::int64_t first, std::int64_t last) {
  const hn::CappedTag<std::uint8_t, kCacheLine> line;
  const auto width = static_cast<std::int64_t>(hn::Lanes(line));
  for (std::int64_t index = first; index < last; ++index) {
    auto seen = hn::Zero(line);
    for (const Traffic input : inputs) {
      const std::byte* from = input.data + index * input.lines * kCacheLine;
      for (const std::byte* end = from + input.lines * kCacheLine; from < end; from += kCacheLine) {
        if constexpr (kPrefetch) __builtin_prefetch(from + kAhead);
        for (std::int64_t i = 0; i < kCacheLine; i += width) {
          seen = hn::Or(seen, hn::LoadU(line, as<std::uint8_t>(from + i)));
        }
      }
    }
    for (const Traffic output : outputs) {
      std::byte* to = output.data + index * output.lines * kCacheLine;
      for (const std::byte* end = to + output.lines * kCacheLine; to < end; to += kCacheLine) {
        if constexpr (kPrefetch && !kStream) __builtin_prefetch(to + kAhead, 1);
        for (std::int64_t i = 0; i < kCacheLine; i += width) {
          if constexpr (kStream) {
            hn::Stream(seen, line, as<std::uint8_t>(to + i));
          } else {
            hn::StoreU(seen, line, as<std::uint8_t>(to + i));
          }
        }
      }
    }
  }
  fence_streams();
}

void move_bytes(std::span<const Traffic> inputs, std::span<const Traffic> outputs,
                std::int64_t first, std::int64_t last, Caching caching) {
  const auto streaming = caching.prefetch ? move_as<true, true> : move_as<true, false>;
  const auto storing = caching.prefetch ? move_as<false, true> : move_as<false, false>;
  (caching.stream ? streaming : storing)(inputs, outputs, first, last);
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void move_bytes(std::span<const Traffic> inputs, std::span<const Traffic> outputs,
                std::int64_t first, std::int64_t last, Caching caching) {
  ONEPASS_DISPATCH(move_bytes)(inputs, outputs, first, last, caching);
}

}  // namespace onepass::cpu
#endif
