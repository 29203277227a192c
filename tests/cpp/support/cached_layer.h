#pragma once

// A program that writes its second and third inputs to a cache, and attends with its first.

#include <array>
#include <cmath>
#include <vector>

#include "base/strided.h"
#include "cpu/program/program.h"
#include "support/array.h"

namespace onepass::testing {

struct CachedLayer {
  int heads;
  int kv_heads;
  std::int64_t depth;
  double softcap = 0;

  double scale() const { return 1 / std::sqrt(static_cast<double>(depth)); }

  /// Its operands are a mask and a bias.
  program::Program compile(bool has_mask = false, bool has_bias = false) const {
    const std::array widths{heads * depth, kv_heads * depth, kv_heads * depth};
    const auto mask = has_mask ? std::optional(0) : std::nullopt;
    const std::array<program::Step, 2> steps{
        program::CacheWrite{{1, 0, widths[1]}, {2, 0, widths[2]}, 0, kv_heads, mask},
        program::CacheRead{{0, 0, widths[0]},
                           0,
                           heads,
                           kv_heads,
                           scale(),
                           true,
                           softcap,
                           mask,
                           has_bias ? std::optional(1) : std::nullopt}};
    return {widths, steps, std::array{program::Result{{3, 0, widths[0]}}}};
  }

  /// q, k and v.
  std::vector<Array> rows(Random& random, std::int64_t sequences, std::int64_t tokens) const {
    return {random.normal(DType::kFloat32, {sequences, tokens, heads * depth}, 0, 2),
            random.normal(DType::kFloat32, {sequences, tokens, kv_heads * depth}, 0.5),
            random.normal(DType::kFloat32, {sequences, tokens, kv_heads * depth}, 1)};
  }

  /// Takes the tokens from the cache's length on through it, so many at a time.
  Array generate(const std::vector<Array>& all, KeyValueCache& cache, std::int64_t step,
                 const Context& context = {}) const {
    const program::Program program = compile();
    Array y(all[0].type());
    while (cache.length() < y.shape()[1]) {
      const auto part = [&](auto view) {
        const std::int64_t count = std::min(step, y.shape()[1] - cache.length());
        return swap_first_axes(slice_of(swap_first_axes(view), cache.length(), count));
      };
      const std::array in{part(all[0].view()), part(all[1].view()), part(all[2].view())};
      const std::array caches{&cache};
      program({.rows = in, .caches = caches}, std::array{part(y.view())}, context);
    }
    return y;
  }
};

}  // namespace onepass::testing
