// The matrix product: one micro-kernel for floats and one for integers, over tiles of any shape.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/gemm.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <utility>

#include "cpu/gemm/amx-inl.h"
#include "cpu/gemm/dot-inl.h"
#include "cpu/gemm/tile-inl.h"
#include "cpu/simd/encoders-inl.h"
#include "cpu/simd/row_scale.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Format>
inline constexpr int kTallRows =
    kIsInt4<Format> || (HWY_TARGET == HWY_AVX2 && std::is_same_v<Format, Int8<false>>)
        ? std::min(4, kFloatRows)
        : kFloatRows;
/// One row needs several panels in flight to hide the latency of its sums.
inline constexpr int kRowVectors = !HWY_TARGET_IS_SVE && HWY_MAX_BYTES <= 32 ? 8 : 4;
/// The narrowest tile, which divides a panel.
inline constexpr int kNarrowVectors = HWY_TARGET_IS_SVE ? 1 : kPanel * 4 / HWY_MAX_BYTES;

/// Some rows, some columns and a range of k.
struct Tile {
  const std::byte* left;
  std::int64_t left_stride;
  const std::byte* weights;
  std::int64_t panel_stride;
  std::int64_t count;  ///< of k, or of the lines that hold its quads
  const float* start;  ///< what the sums are added to
  std::int64_t start_stride;
  const float* scales;
  float* out;
  std::int64_t out_stride;
  const float* added;
  std::int64_t added_stride;
  /// Between them, the tiles of one strip prefetch the next strip: so many bytes for each k.
  const std::byte* ahead;
  std::int64_t ahead_stride;
  std::int64_t ahead_period;  ///< so many k come to about one line
  std::int64_t ahead_first;   ///< the first k to ask at, or -1
};

/// Where a tile's weights are.
template <class Format, int kRows, int kVectors>
struct Grid : TileOrder<kRows, kVectors> {
  static constexpr std::int64_t kLine = kPanel * Format::kSize;  ///< bytes of a panel for each k

  static HWY_INLINE const std::byte* weights(const Tile& tile, std::int64_t column,
                                             std::int64_t k) {
    return tile.weights + column / kPanel * tile.panel_stride + column % kPanel * Format::kSize +
           k * kLine;
  }

  /// Called for each k in turn. With one panel a tile, a prefetch costs less than a branch. With
  /// several, asking for a line again and again takes the fill buffers that the weights need.
  struct Prefetcher {
    HWY_INLINE void operator()(const Tile& tile, std::int64_t k) {
      // Expanding int4 leaves the hardware too few loads in flight to run ahead by itself.
      if constexpr (kRows <= 2 && !kIsInt4<Format>) return;
      if constexpr (HWY_MAX_BYTES > 32) {
        if (HWY_LIKELY(k != due)) return;
        due += tile.ahead_period;
      }
      const std::int64_t width = kVectors * lanes();
#pragma GCC unroll 4
      for (std::int64_t panel = 0; panel * kPanel < width; ++panel) {
        __builtin_prefetch(tile.ahead + panel * tile.panel_stride + k * tile.ahead_stride, 0, 2);
      }
    }

    std::int64_t due;
  };
};

template <class G, class Format, int... kIndex>
HWY_INLINE void sum_float_panels(const Tile& tile, std::integer_sequence<int, kIndex...> indices) {
  typename G::Prefetcher prefetch{tile.ahead_first};
  sum_floats<G>(
      tile.count, [&](std::int64_t k) ONEPASS_LAMBDA { prefetch(tile, k); },
      [&](int row, std::int64_t k)
          ONEPASS_LAMBDA { return as<float>(tile.left + row * tile.left_stride)[k]; },
      [&](std::int64_t column, std::int64_t k)
          ONEPASS_LAMBDA { return Format::widen(G::weights(tile, column, k)); },
      [&](Vector sum, int row, std::int64_t column) ONEPASS_LAMBDA {
        hn::StoreU(hn::Add(sum, hn::LoadU(F32(), tile.start + row * tile.start_stride + column)),
                   F32(), tile.out + row * tile.out_stride + column);
      },
      indices, (static_cast<void>(kIndex), hn::Zero(F32()))...);
}

template <class G, class Format, int kRows, int... kIndex, class... Sums>
HWY_INLINE void sum_int8(const Tile& tile, std::integer_sequence<int, kIndex...> /*indices*/,
                         Sums... sums) {
  const auto header = [&](int row) ONEPASS_LAMBDA {
    return as<QuantizedRow>(tile.left + row * tile.left_stride);
  };
  const auto quantized = [&](int row) ONEPASS_LAMBDA {
    return tile.left + row * tile.left_stride + sizeof(QuantizedRow);
  };
  ((sums = ints(header(G::row(kIndex))->offset)), ...);
  if (tile.added != nullptr) {
    (__builtin_prefetch(tile.added + G::row(kIndex) * tile.added_stride + G::column(kIndex)), ...);
  }
  typename G::Prefetcher prefetch{tile.ahead_first};
  constexpr int kQuads = Format::kQuads;
  const auto add = [&](Ints sum, int index, std::int64_t k, int quad) ONEPASS_LAMBDA {
    return dot<Format>(sum, Format::stored(G::weights(tile, G::column(index), k), quad),
                       quantized(G::row(index)) + 4 * (kQuads * k + quad));
  };
#pragma GCC unroll 2
  for (std::int64_t k = 0; k < tile.count; ++k) {
    prefetch(tile, k);
    if constexpr (kQuads == 2 && kRows == 1) {
      ((sums = add(add(sums, kIndex, k, 0), kIndex, k, 1)), ...);
    } else {
      ((sums = add(sums, kIndex, k, 0)), ...);
      if constexpr (kQuads == 2) ((sums = add(sums, kIndex, k, 1)), ...);
    }
  }
  if constexpr (Format::kSpills) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const auto* spill = as<Spill>(quantized(row) + padded_depth(4 * tile.count * kQuads));
      for (const Spill* end = spill + header(row)->spills; spill != end; ++spill) {
        const auto stored = [&](int index) ONEPASS_LAMBDA {
          return Format::stored(G::weights(tile, G::column(index), spill->quad / kQuads),
                                spill->quad % kQuads);
        };
        ((sums =
              G::row(kIndex) == row ? dot<Format>(sums, stored(kIndex), &spill->quantized) : sums),
         ...);
      }
    }
  }
  const auto finish = [&](Ints sum, int row, std::int64_t column) ONEPASS_LAMBDA {
    const Vector scaled = hn::Mul(float_of<Format>(sum), hn::LoadU(F32(), tile.scales + column));
    Vector result = hn::MulAdd(scaled, hn::Set(F32(), header(row)->scale),
                               hn::LoadU(F32(), tile.start + column));
    if (tile.added != nullptr) {
      result = hn::Add(result, hn::LoadU(F32(), tile.added + row * tile.added_stride + column));
    }
    hn::StoreU(result, F32(), tile.out + row * tile.out_stride + column);
  };
  (finish(sums, G::row(kIndex), G::column(kIndex)), ...);
}

template <class Format, int kRows, int kVectors, int... kIndex>
HWY_NOINLINE void sum_tile(const Tile& shared, std::integer_sequence<int, kIndex...> indices) {
  using G = Grid<Format, kRows, kVectors>;
  const Tile tile = shared;  // A copy, which no store can change.
  if constexpr (kIsInt8<Format>) {
    sum_int8<G, Format, kRows>(tile, indices, (static_cast<void>(kIndex), ints(0))...);
  } else {
    sum_float_panels<G, Format>(tile, indices);
  }
}

/// Runs the micro-kernel for `rows` rows, of at most kRows.
template <class Format, int kRows, int kVectors>
HWY_INLINE void sum_rows(const Tile& tile, std::int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return sum_rows<Format, kRows - 1, kVectors>(tile, rows);
  }
  sum_tile<Format, kRows, kVectors>(tile, std::make_integer_sequence<int, kRows * kVectors>());
}

HWY_INLINE const float* moved(const float* optional, std::int64_t distance) {
  return optional != nullptr ? optional + distance : nullptr;
}

/// Computes the whole strips of kVectors that fit from `column` on, and returns where they end.
template <class Format, int kRows, int kVectors>
HWY_INLINE std::int64_t multiply_strips(const Rows& rows, const Panels& panels,
                                        const Product& product, std::int64_t column) {
  constexpr bool kIsQuantized = kIsInt8<Format>;
  constexpr std::int64_t kLine = kPanel * Format::kSize;
  const std::int64_t width = kVectors * lanes();
  const std::int64_t depth =
      kIsQuantized ? ceil_div(panels.depth, kIsInt4<Format> ? 8 : 4) : panels.depth;
  const std::int64_t run = kIsQuantized ? depth : panels.run;
  // Tiles of nearly equal height: a last one of a row or two would wait on its own sums.
  const std::int64_t tiles = ceil_div(rows.count, kRows);
  const std::int64_t height = rows.count / tiles;
  const std::int64_t taller = rows.count % tiles;
  Tile tile{};
  tile.left_stride = rows.stride;
  tile.panel_stride = panels.stride;
  tile.out_stride = product.stride;
  tile.added_stride = product.added_stride;
  tile.ahead_stride = ceil_div(kLine, tiles);
  tile.ahead_period = kCacheLine / tile.ahead_stride;
  // A strip of one tile uses each weight once, and the hardware fetches them as fast as it can.
  tile.ahead_first = tiles > 1 ? 0 : -1;
  for (; column + width <= product.last; column += width) {
    tile.scales = kIsQuantized ? panels.scales + column : nullptr;
    for (std::int64_t k = 0; k < depth; k += run) {
      tile.count = std::min(run, depth - k);
      tile.weights = panels.data + column / kPanel * panels.stride +
                     column % kPanel * Format::kSize + k * kLine;
      tile.ahead = panels.next != nullptr ? panels.next
                                          : tile.weights + ceil_div(width, kPanel) * panels.stride;
      tile.left = rows.data + k * 4;
      tile.out = product.data + (column - product.first);
      tile.added = moved(product.added, column - product.first);
      tile.start_stride = k == 0 ? 0 : product.stride;
      for (std::int64_t index = 0; index < tiles; ++index) {
        const std::int64_t count = height + (index < taller ? 1 : 0);
        tile.start = k == 0 ? panels.bias + column : tile.out;
        sum_rows<Format, kRows, kVectors>(tile, count);
        tile.left += count * rows.stride;
        tile.out += count * product.stride;
        tile.added = moved(tile.added, count * product.added_stride);
        tile.ahead += tile.count * tile.ahead_stride;
      }
    }
  }
  return column;
}

template <class Format>
HWY_NOINLINE void multiply_as(const Rows& rows, const Panels& panels, const Product& product) {
  constexpr int kRows = kTallRows<Format>;
  std::int64_t column = product.first;
  if (rows.count == 1) {
    column = multiply_strips<Format, 1, kRowVectors>(rows, panels, product, column);
  } else if (rows.count <= kRows * kTallVectors / 4) {
    column = multiply_strips<Format, kRows * kTallVectors / 4, 4>(rows, panels, product, column);
  }
  column = multiply_strips<Format, kRows, kTallVectors>(rows, panels, product, column);
  if constexpr (kNarrowVectors < kTallVectors) {
    multiply_strips<Format, kRows, kNarrowVectors>(rows, panels, product, column);
  }
}

void multiply_int8(const Rows& rows, const Panels& panels, const Product& product) {
#if ONEPASS_AVX512
  if (rows.count >= kLeastAmxRows && active_instruction_set().int8 == Int8Unit::kAmx) {
    return multiply_amx<AmxUnit>(rows, panels, product);
  }
#elif HWY_ARCH_ARM_A64
  if (rows.count > 1 && active_instruction_set().int8 == Int8Unit::kI8mm) {
    return multiply_i8mm(rows, panels, product);
  }
#endif
  with_int8([&]<class Format>(Format)
                ONEPASS_LAMBDA { multiply_as<Format>(rows, panels, product); });
}

/// Rows that fit one tile use each weight once, and expand it in registers.
void multiply_int4(const Rows& rows, const Panels& panels, const Product& product) {
  using Format = Int4<Int8<false>>;
  if (rows.count <= kTallRows<Format>) {
    return with_int8([&]<class Base>(Base)
                         ONEPASS_LAMBDA { multiply_as<Int4<Base>>(rows, panels, product); });
  }
  constexpr std::int64_t kLine = 4 * kPanel;
  const std::int64_t width = round_up(kTallVectors * lanes(), kPanel);
  for (std::int64_t column = product.first; column < product.last; column += width) {
    const std::int64_t count = std::min(width, product.last - column);
    const std::byte* const from = panels.data + column / kPanel * panels.stride;
    const std::int64_t bytes = count / kPanel * panels.stride;
    for (std::int64_t line = 0; line < bytes; line += kLine) {
      for (std::int64_t part = 0; part < kLine; part += chunk()) {
        auto* const to = as<std::uint8_t>(rows.room + 2 * line + part);
        const Bytes first = Format::stored(from + line + part, 0);
        hn::Store(Format::stored(from + line + part, 1), U8(), to + kLine);
        hn::Store(first, U8(), to);
      }
    }
    multiply_int8(rows,
                  {rows.room, 2 * panels.stride, panels.depth, panels.run, panels.bias + column,
                   panels.scales + column, DType::kInt8, false, from + bytes},
                  {0, count, product.data + (column - product.first), product.stride,
                   moved(product.added, column - product.first), product.added_stride});
  }
}

void multiply(const Rows& rows, const Panels& panels, const Product& product) {
  if (panels.is_int4) return multiply_int4(rows, panels, product);
  if (panels.dtype == DType::kInt8) return multiply_int8(rows, panels, product);
  with_format(panels.dtype, [&]<class Format>(Format)
                                ONEPASS_LAMBDA { multiply_as<Format>(rows, panels, product); });
}

void prepare_quantized(QuantizedRow& row, std::int64_t depth) {
  std::fill(row.quantized() + depth, row.quantized() + padded_depth(depth), std::byte{0});
  finish_quantized(row, depth);
}

void encode_row(const float* values, std::int64_t depth, float absmax, QuantizedRow& row) {
  const Operand x = float_rows(values);
  const RowScale scaling = row_scale(absmax, 127);
  const float multiplier = scaling.multiplier;
  row.scale = scaling.scale;
  sweep(0, depth, [&](auto at) ONEPASS_LAMBDA {
    const Bytes quantized =
        multiplier == 0 ? hn::Zero(U8()) : encode_integer(U8(), load<Float32>(at, x), multiplier);
    hn::Store(quantized, U8(), as<std::uint8_t>(row.quantized() + at.index));
  });
  finish_quantized(row, depth);
}

void quantize_row(const float* values, std::int64_t depth, QuantizedRow& row) {
  const Operand x = float_rows(values);
  Ints absmaxes = ints(0);
  sweep(0, depth,
        [&](auto at) ONEPASS_LAMBDA { absmaxes = raise_absmax(absmaxes, load<Float32>(at, x)); });
  HWY_NAMESPACE::encode_row(values, depth, absmax_of(absmaxes), row);
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void multiply(const Rows& rows, const Panels& panels, const Product& product) {
  ONEPASS_DISPATCH(multiply)(rows, panels, product);
}

bool adds_in_tiles() {
  const Int8Unit unit = active_instruction_set().int8;
  return unit != Int8Unit::kAmx && unit != Int8Unit::kI8mm;
}

void prepare_quantized(QuantizedRow& row, std::int64_t depth) {
  ONEPASS_DISPATCH(prepare_quantized)(row, depth);
}

void quantize_row(const float* values, std::int64_t depth, QuantizedRow& row) {
  ONEPASS_DISPATCH(quantize_row)(values, depth, row);
}

void encode_row(const float* values, std::int64_t depth, float absmax, QuantizedRow& row) {
  ONEPASS_DISPATCH(encode_row)(values, depth, absmax, row);
}

}  // namespace onepass::cpu
#endif
