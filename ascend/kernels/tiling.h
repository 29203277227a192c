#pragma once

// What the host tells a kernel. A kernel's arguments must be plain structures of basic types, so
// enumerators travel as integers.

#include <cstdint>

namespace onepass::ascend::kernel {

/// How a tensor's elements are stored.
enum Storage : uint8_t {
  kAbsent,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt4,
  kInt32,
  kInt64,
  kFloat8E4M3FN,
  kFloat8E5M2,
  kHiFloat8
};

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
/// The quantizer takes a row this long as one tile, if it fits.
constexpr int32_t kMaxWholeRow = 5 * kBlock;
/// A Reducer has room for this many results, of two floats each, and for its temporary.
constexpr int32_t kReducerResults = 64;
constexpr int32_t kReducerFloats = 2 * kReducerResults + 2 * kMaxWholeRow / kLanes;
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

/// For GroupNorm on tensors in UB. The grid's tiles are slices of one channel.
struct LocalGroupNormTiling {
  Grid grid;
  Epsilon epsilon;
  int32_t channels;
  int32_t pitch;  ///< from one channel to the next, in elements
  int32_t spare;  ///< the floats of the temporary buffer that the statistics take
};

/// The grid's rows are channels, and its columns pixels.
struct GroupNormTiling {
  Grid grid;
  Epsilon epsilon;
  float gamma_offset;
  int32_t activation;
  int64_t gamma_size, beta_size, bias_size;  ///< C, or N * C
  int32_t x, gamma, beta, bias, stats;
  LocalGroupNormTiling local;  ///< for a group that stays in UB
};

/// The grid is y's.
struct GateTiling {
  Grid grid;
  int32_t x, bias;
};

constexpr int32_t kGates = 4;
/// Of an AI core.
constexpr int32_t kVectorCores = 2;
constexpr int32_t kFractalRows = 16;
constexpr int32_t kFractalBytes = 512;
/// A tile of weights takes half of L0B.
constexpr int32_t kCubeColumns = 128;
constexpr int32_t kCubeDepthBytes = 256;
constexpr int32_t kCubeTileBytes = kCubeColumns * kCubeDepthBytes;

/// DynamicRNNV2's workspace, in bytes. The shared part comes first, and starts with the quantized
/// weights. Then each AI core has a part, which starts with h.
struct RnnPlaces {
  int64_t weight_scales, shared_bytes;
  int64_t quantized_x, sums, core_bytes;
};

struct RnnTiling {
  int64_t batch;
  RnnPlaces places;
  int32_t steps, inputs, units;
  int32_t padded_units;               ///< a multiple of kLanes
  int32_t pitch;                      ///< the units that the gates take at a time
  int32_t band_rows;                  ///< the sequences that an AI core takes at a time
  int32_t sums_stride;                ///< 4H, padded to whole fractals
  int32_t operand;                    ///< the Storage that the Cube multiplies
  int32_t parts;                      ///< how many of those h is the sum of
  int32_t l1_rows_bytes;              ///< for a band of x or of h
  int32_t keeps_input, keeps_hidden;  ///< whether those weights stay in L1
  int32_t candidate, forget_gate;     ///< their places among the gates
  int32_t reverse;
  float forget_bias;
  int32_t x, weight_input, weight_hidden, b, seq_length, init_h, init_c, gates;
};

}  // namespace onepass::ascend::kernel
