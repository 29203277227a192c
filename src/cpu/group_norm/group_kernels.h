#pragma once

// The kernels of group_norm, for both layouts. They run under FloatMode.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/scalar.h"
#include "cpu/rows/row_kernels.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/operand.h"
#include "onepass/activation.h"

namespace onepass::cpu {

/// A value for each sample and channel; strides are in bytes.
struct ChannelValues {
  const std::byte* data;  ///< null when absent
  std::int64_t sample_stride;
  std::int64_t channel_stride;
  DType dtype;
  float otherwise;  ///< the value when absent

  bool present() const { return data != nullptr; }
  float at(std::int64_t sample, std::int64_t channel) const {
    return present() ? load_float(data + sample * sample_stride + channel * channel_stride, dtype)
                     : otherwise;
  }

  /// Copies the values of `count` channels from `first` on.
  void read(std::int64_t sample, std::int64_t first, std::int64_t count, float* to) const {
    if (!present()) {
      std::fill_n(to, count, otherwise);
    } else if (channel_stride == size_of(dtype)) {
      widen(data + sample * sample_stride + first * channel_stride, dtype, count, to);
    } else {
      for (std::int64_t i = 0; i < count; ++i) to[i] = at(sample, first + i);
    }
  }
};

struct GroupParameters {
  std::int64_t groups;
  std::int64_t group_channels;
  std::int64_t pixels;  ///< elements in one channel of one sample
  ChannelValues bias;
  ChannelValues gamma;
  ChannelValues beta;
  float gamma_offset;
  Activation activation;
};

// Most groups can fold their normalization into gamma and beta, which leaves one multiply-add. That
// keeps the error bound if the mean is small beside the spread and no factor is extreme.

inline constexpr float kLargestFolded = 0x1p50F;
/// The squared mean, over the variance.
inline constexpr float kFarthestFolded = 16;
/// The most channels that the kernels for small images fold at once.
inline constexpr std::int64_t kMostTabled = 2048;

inline bool folds(float factor) {
  return factor == 0 ||
         (std::abs(factor) >= 1 / kLargestFolded && std::abs(factor) <= kLargestFolded);
}

inline bool folds(const Normalizer& norm, float mean, float variance) {
  return norm.prescale == 1 && folds(norm.gain) && mean * mean <= kFarthestFolded * variance;
}

struct Affine {
  float weight;
  float offset;
};

inline Affine fold(const Normalizer& norm, Affine affine) {
  const float weight = norm.gain * affine.weight;
  return {weight, affine.offset - norm.mean * weight};
}

// Channels-first: a row is one group of one sample.

struct GroupTile {
  Operand x;
  Operand y;
  std::int64_t row;  ///< of the tile's first element
  std::int64_t column;
  Extent extent;
};

void normalize_groups(const GroupParameters& parameters, const GroupTile& tile, RowStates states);

// Channels-last: x is one dense run of pixels. Tables have kLongestChunk entries of padding.

/// Where measure_columns works. Each table has an entry for each column.
struct ColumnTables {
  const float* bias;  ///< added to x; null for none
  float* pivots;
  double* means;    ///< the result
  double* squares;  ///< the result: the sum of squared distances from the mean
};

/// Takes x as a dense matrix, and finds the moments of each column.
void measure_columns(const Operand& x, Extent extent, const ColumnTables& tables);

/// Whether each of these factors folds.
bool all_fold(const float* factors, std::int64_t count);

/// `fold` for every channel. The extent is the groups, and the channels of each.
void fold_groups(const Normalizer* norms, Extent extent, const float* gamma, const float* beta,
                 float* weight, float* offset);

/// A sample of up to kFewPixels pixels, kMaxTileRows groups and kMostTabled channels, without bias.
struct SmallSample {
  Operand x;  ///< a row is a pixel
  std::int64_t pixels;
  Extent groups;  ///< the groups, and the channels of each
  const float* gamma;
  const float* beta;
  float* weight;
  float* offset;
};

inline constexpr std::int64_t kFewPixels = 64;

/// Fills in the groups' states, and the weights and offsets that they fold into. Returns false,
/// with nothing of use written, if a group is extreme or does not fold.
bool fold_sample(const SmallSample& sample, double epsilon, RowStates states);

/// y = x * weight + offset if the sample folds, and otherwise the same of
/// ((x + bias) * prescale - mean) * gain. Each table has an entry for each channel, and its padding
/// starts the channels over.
struct ChannelTables {
  std::int64_t channels;
  bool folded;
  const float* bias;  ///< null for none
  const float* prescale;
  const float* mean;
  const float* gain;
  const float* weight;
  const float* offset;
};

/// Normalizes and activates `count` elements, from a pixel's first channel on.
void normalize_pixels(const Operand& x, const Operand& y, std::int64_t count,
                      const ChannelTables& tables, Activation activation);

}  // namespace onepass::cpu
