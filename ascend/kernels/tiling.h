#pragma once

// What the host tells a kernel. A kernel's arguments must be plain structures of basic types, so
// enumerators travel as integers.

#include <cstdint>

namespace onepass::ascend::kernel {

/// How a tensor's elements are stored.
enum Storage : uint8_t { kAbsent, kFloat32, kFloat16, kBFloat16, kInt8, kInt4 };

/// The tilings, numbered as CANN's tiling keys are.
enum Key : uint8_t {
  kNothing,    ///< an empty batch, for which no kernel starts
  kNormal,     ///< a tile holds several whole rows
  kSingleRow,  ///< a row or group arrives in tiles, and stays in UB
  kSliceD,     ///< only one tile of it is in UB at a time
};

enum Nonlinearity : uint8_t { kIdentity, kGeluTanh, kSilu, kRelu };

constexpr int32_t kFloatBytes = 4;
/// Rows start this many elements apart in UB, or a multiple: 32 bytes of the narrowest type.
constexpr int32_t kLanes = 64;
/// Rows are reduced in blocks of this many elements, merged in order. Slices are whole blocks, so
/// every tiling gives the same bits.
constexpr int32_t kBlock = 2048;
constexpr int32_t kMaxTileRows = 32;
constexpr int32_t kMaxTileColumns = 4 * kBlock;
/// The longest row or group. Indices inside one are 32-bit.
constexpr int32_t kMaxWidth = 1 << 30;
/// UB for the small buffers, whose sizes do not depend on the shape.
constexpr int32_t kSmallBytes = 2560;

/// A row whose squares leave float32's range is measured again, multiplied or divided by this.
constexpr float kRescale = 0x1p84F;

/// A matrix, and how it is cut. A band is the rows that a core finishes before it goes on: those
/// of one tile, or the channels of one group.
struct Grid {
  int64_t rows;
  int32_t width;
  int32_t padded_width;  ///< a multiple of kLanes
  int32_t key;
  int32_t band_rows;
  int32_t tile_rows;     ///< 1 unless a tile holds whole rows
  int32_t pitch;         ///< the columns of a tile, and the step between its rows in UB
  int32_t vectors;       ///< how many parameters have an element for each column
  int32_t vector_bytes;  ///< in an element of the widest parameter
  int32_t resident;      ///< whether those vectors stay in UB
  int32_t output_bytes;  ///< in an element of the widest output
};

struct Epsilon {
  float plain;
  float rescaled;  ///< times kRescale squared, which may bring it into float32's range
};

// Members named after tensors hold their Storage.

struct QuantTiling {
  Grid grid;
  Epsilon epsilon;
  float gamma_offset;
  float largest_quantized;
  float min_absmax;
  int32_t x1, x2, gamma, smooth1, smooth2, beta, y1, y2, y3, y4;
};

struct LayerNormTiling {
  Grid grid;
  Epsilon epsilon;
  float gamma_offset;
  int32_t x, gamma, beta, y, stats;
};

/// The grid's rows are channels, and its columns pixels.
struct GroupNormTiling {
  Grid grid;
  Epsilon epsilon;
  float gamma_offset;
  int32_t activation;
  int64_t gamma_size, beta_size, bias_size;  ///< C, or N * C
  int32_t x, gamma, beta, bias, stats;
};

/// The grid is y's.
struct GateTiling {
  Grid grid;
  int32_t x, bias;
};

}  // namespace onepass::ascend::kernel
