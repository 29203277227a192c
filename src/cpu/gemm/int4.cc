#include "cpu/gemm/int4.h"

#include <algorithm>
#include <cmath>

namespace onepass {
namespace {

constexpr std::size_t kMagnitudes = 129;
constexpr std::size_t kPositiveLevels = 8;
constexpr int kTriedSteps = 24;
/// The root mean square that the levels suit.
constexpr double kLevelsSpread = 46.5;

double positive_level(std::size_t index) { return kInt4Levels[kPositiveLevels + index]; }

/// The first magnitude that is nearer to a later level, if the levels are multiplied by `step`.
std::size_t end_of_level(std::size_t index, double step) {
  if (index + 1 == kPositiveLevels) return kMagnitudes;
  const double middle = step * (positive_level(index) + positive_level(index + 1)) / 2;
  return std::min(kMagnitudes, static_cast<std::size_t>(middle) + 1);
}

/// Running sums over a row's magnitudes, from which any step is judged without the row.
class Magnitudes {
 public:
  Magnitudes(const std::byte* row, std::int64_t count) {
    std::array<std::int32_t, 256> seen{};
    std::for_each_n(row, count, [&](std::byte value) { ++seen[static_cast<std::size_t>(value)]; });
    for (std::size_t size = 0; size < kMagnitudes; ++size) {
      const double own = seen[size] + (size % 128 == 0 ? 0 : seen[256 - size]);
      counts_[size + 1] = counts_[size] + own;
      sums_[size + 1] = sums_[size] + own * static_cast<double>(size);
      squares_ += own * static_cast<double>(size * size);
    }
  }

  double squares() const { return squares_; }

  /// The product of the row with its levels, and that of the levels with themselves.
  std::array<double, 2> products(double step) const {
    std::array<double, 2> found{};
    for (std::size_t index = 0, first = 0; index < kPositiveLevels; ++index) {
      const std::size_t end = end_of_level(index, step);
      const double level = positive_level(index);
      found[0] += level * (sums_[end] - sums_[first]);
      found[1] += level * level * (counts_[end] - counts_[first]);
      first = end;
    }
    return found;
  }

 private:
  std::array<double, kMagnitudes + 1> counts_{};
  std::array<double, kMagnitudes + 1> sums_{};
  double squares_ = 0;
};

/// The one whose levels have the smallest angle to the row. With a step of 1 nothing is clipped.
double best_step(const Magnitudes& row, std::int64_t count) {
  const double usual = std::sqrt(row.squares() / static_cast<double>(count)) / kLevelsSpread;
  double best = 1;
  double most = 0;
  for (int tried = 0; tried <= kTriedSteps; ++tried) {
    const double step = tried == 0 ? 1 : usual * (0.8 + 0.5 * tried / kTriedSteps);
    const auto [shared, own] = row.products(step);
    if (shared * shared / own <= most) continue;
    most = shared * shared / own;
    best = step;
  }
  return best;
}

}  // namespace

float round_to_int4(std::byte* row, std::int64_t count) {
  const Magnitudes magnitudes(row, count);
  const double step = best_step(magnitudes, count);
  std::array<std::byte, 256> indices{};
  for (std::size_t index = 0, size = 0; index < kPositiveLevels; ++index) {
    for (const std::size_t end = end_of_level(index, step); size < end; ++size) {
      indices[size] = static_cast<std::byte>(kPositiveLevels + index);
      if (size > 0) indices[256 - size] = static_cast<std::byte>(kPositiveLevels - 1 - index);
    }
  }
  for (std::int64_t pair = 0; pair < count / 2; ++pair) {
    row[pair] = indices[static_cast<std::size_t>(row[2 * pair])] |
                indices[static_cast<std::size_t>(row[2 * pair + 1])] << 4;
  }
  const auto [shared, own] = magnitudes.products(step);
  return static_cast<float>(shared / own);
}

void widen_int4(std::byte* row, std::int64_t count) {
  for (std::int64_t index = count - 1; index >= 0; --index) {
    const auto pair = static_cast<std::size_t>(row[index / 2]);
    row[index] = static_cast<std::byte>(kInt4Levels[pair >> (index % 2 * 4) & 15U]);
  }
}

}  // namespace onepass
