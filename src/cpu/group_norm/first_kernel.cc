// The kernel that writes group_norm's result for channels-first tensors.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/group_norm/first_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>

#include "cpu/group_norm/group_terms-inl.h"
#include "cpu/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Walks the channels that one row of a tile passes through.
struct ChannelCursor {
  HWY_INLINE ChannelCursor(const GroupParameters& parameters, const GroupTile& tile,
                           std::int64_t row)
      : sample((tile.row + row) / parameters.groups),
        channel((tile.row + row) % parameters.groups * parameters.group_channels +
                tile.column / parameters.pixels),
        end(parameters.pixels - tile.column % parameters.pixels) {}

  HWY_INLINE void advance(const GroupParameters& parameters) {
    ++channel;
    end += parameters.pixels;
  }

  HWY_INLINE float value(const ChannelValues& values) const { return values.at(sample, channel); }

  std::int64_t sample;
  std::int64_t channel;
  std::int64_t end;  ///< the column of the tile where the channel ends
};

/// Whether every gamma from the cursor up to a column folds.
bool gammas_fold(const GroupParameters& parameters, ChannelCursor cursor, std::int64_t columns) {
  for (; folds(cursor.value(parameters.gamma) + parameters.gamma_offset);
       cursor.advance(parameters)) {
    if (cursor.end >= columns) return true;
  }
  return false;
}

/// One sweep covers all channels of a row, so that short channels do not each end in a tail.
template <class Format, Activation kActivation>
HWY_NOINLINE void normalize_rows(const GroupParameters& parameters, const GroupTile& tile,
                                 RowStates states, std::int64_t first, std::int64_t rows) {
  const bool biased = parameters.bias.present();
  const bool stream = can_stream(tile.y);
  const std::int64_t columns = tile.extent.columns;
  for (std::int64_t row = first; row < first + rows; ++row) {
    const Operand x = tile.x.row(row);
    const Operand y = tile.y.row(row);
    const Normalizer norm = states.norm(row);
    const std::int64_t fetched = (tile.extent.rows - row) * (columns / 2);
    ChannelCursor cursor(parameters, tile, row);
    const bool folded =
        !biased &&
        folds(norm, states.at(RowStates::kScalar, row), states.at(RowStates::kSecondScalar, row)) &&
        gammas_fold(parameters, cursor, columns);
    const auto write_at = [&](auto at, auto biases, auto gammas, auto betas) ONEPASS_LAMBDA {
      prefetch_ahead<Format, 2>(at, x, fetched);
      Floats values = load<Format>(at, x);
      if (HWY_UNLIKELY(!folded)) {
        if (biased) values = add(values, biases);
        values = mul_add(mul_sub(values, norm.prescale, norm.mean), norm.gain, norm.shift);
      }
      store<Format>(
          at, y, activate<kActivation, kDegreeFor<Format>>(mul_add(values, gammas, betas)), stream);
    };

    float bias = 0;
    float gamma = 0;
    float beta = 0;
    const auto read_channel = [&]() ONEPASS_LAMBDA {
      if (biased) bias = cursor.value(parameters.bias);
      Affine affine{cursor.value(parameters.gamma) + parameters.gamma_offset,
                    cursor.value(parameters.beta)};
      if (folded) affine = fold(norm, affine);
      gamma = affine.weight;
      beta = affine.offset;
    };
    read_channel();
    for (std::int64_t index = 0; index < columns; index += chunk()) {
      for (const std::int64_t stop = std::min(cursor.end, columns) - chunk(); index <= stop;
           index += chunk()) {
        write_at(Whole{index}, bias, gamma, beta);
      }
      // This position holds the start of other channels, or the end of the row.
      Floats biases = splat(bias);
      Floats gammas = splat(gamma);
      Floats betas = splat(beta);
      const std::int64_t last = std::min(index + chunk(), columns);
      while (cursor.end < last) {
        const std::int64_t kept = cursor.end - index;
        cursor.advance(parameters);
        read_channel();
        if (biased) biases = splice(kept, biases, bias);
        gammas = splice(kept, gammas, gamma);
        betas = splice(kept, betas, beta);
      }
      sweep(index, last, [&](auto at) ONEPASS_LAMBDA { write_at(at, biases, gammas, betas); });
    }
  }
}

/// The folded weights and offsets of some groups of one sample.
struct FoldedChannels {
  HWY_ALIGN std::array<float, kMostTabled + kLongestChunk> weights;
  HWY_ALIGN std::array<float, kMostTabled + kLongestChunk> offsets;
};

/// Writes rows that follow each other in memory as one, looking up each element's channel.
template <class Format, Activation kActivation>
HWY_NOINLINE void normalize_folded(const GroupTile& tile, std::int64_t first, std::int64_t rows,
                                   const Repeats channels, const FoldedChannels& folded) {
  const Operand x = tile.x.row(first);
  const Operand y = tile.y.row(first);
  const bool stream = can_stream(y);
  const std::int64_t fetched = (tile.extent.rows - first) * (tile.extent.columns / 2);
  sweep(0, rows * tile.extent.columns, [&](auto at) ONEPASS_LAMBDA {
    prefetch_ahead<Format, 2>(at, x, fetched);
    const Floats values =
        mul_add(load<Format>(at, x), channels.chunk_of(folded.weights.data(), at.index),
                channels.chunk_of(folded.offsets.data(), at.index));
    store<Format>(at, y, activate<kActivation, kDegreeFor<Format>>(values), stream);
  });
}

/// Folds `count` groups from a row of the tensor on, or says that some gamma does not fold.
bool fold_rows(const GroupParameters& parameters, std::int64_t row, std::int64_t count,
               RowStates states, FoldedChannels& folded) {
  const std::int64_t sample = row / parameters.groups;
  const std::int64_t first = row % parameters.groups * parameters.group_channels;
  const std::int64_t channels = count * parameters.group_channels;
  float* const weights = folded.weights.data();
  float* const offsets = folded.offsets.data();
  parameters.gamma.read(sample, first, channels, weights);
  parameters.beta.read(sample, first, channels, offsets);
  for (std::int64_t i = 0; i < channels; i += lanes()) {
    hn::Store(hn::Add(hn::Load(F32(), weights + i), hn::Set(F32(), parameters.gamma_offset)), F32(),
              weights + i);
  }
  if (!factors_fold(weights, channels)) return false;
  fold_channels(states, {count, parameters.group_channels}, weights, offsets, weights, offsets);
  return true;
}

/// Short channels go through tables, some rows at a time. Both ways give the same bits.
void normalize_groups(const GroupParameters& parameters, const GroupTile& tile, RowStates states) {
  const auto [rows, columns] = tile.extent;
  const bool tabled = parameters.pixels < 2 * chunk() && parameters.group_channels <= kMostTabled &&
                      columns == parameters.group_channels * parameters.pixels &&
                      !parameters.bias.present();
  const std::int64_t row_bytes = columns * size_in<Mixed>(tile.x.dtype);
  const bool dense = tile.x.stride == row_bytes && tile.y.stride == row_bytes;
  FoldedChannels folded;
  for (std::int64_t first = 0, count = rows; first < rows; first += count) {
    const std::int64_t row = tile.row + first;
    bool folds = false;
    if (tabled) {
      count = std::min({dense ? rows - first : 1, parameters.groups - row % parameters.groups,
                        kMostTabled / parameters.group_channels, kSliceColumns / columns});
      count = groups_that_fold(states.from(first), count);
      folds = count > 0 && fold_rows(parameters, row, count, states.from(first), folded);
      count = std::max<std::int64_t>(count, 1);
    }
    with_norm_activation(tile.x.dtype, parameters.activation,
                         [&]<class Format>(Format, auto activation) ONEPASS_LAMBDA {
                           if (folds) {
                             normalize_folded<Format, activation()>(
                                 tile, first, count, Repeats(parameters.pixels), folded);
                           } else {
                             normalize_rows<Format, activation()>(parameters, tile, states, first,
                                                                  count);
                           }
                         });
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void normalize_groups(const GroupParameters& parameters, const GroupTile& tile, RowStates states) {
  ONEPASS_DISPATCH(normalize_groups)(parameters, tile, states);
}

}  // namespace onepass::cpu
#endif
