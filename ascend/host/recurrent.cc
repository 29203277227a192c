// DynamicRNNV2: its refusals, and how it shares out UB, L1 and the workspace.

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "host/call.h"
#include "host/operators.h"
#include "host/storage.h"

namespace onepass::ascend {
namespace {

using kernel::kFloatBytes;
using kernel::kFractalRows;
using kernel::kGates;
using kernel::RnnTiling;

constexpr Checker kRnn("ascend::dynamic_rnn_v2");
constexpr std::int64_t kSliceUnits = 512;
/// Cores share no line of the device's cache.
constexpr std::int64_t kLineBytes = 512;

/// The type that the Cube multiplies.
DType operand_of(const DynamicRnnV2Inputs& in, const DynamicRnnV2Options& options) {
  if (options.quantize) return DType::kInt8;
  for (const auto& [name, weights] :
       {Argument{"weight_input", in.weight_input}, Argument{"weight_hidden", in.weight_hidden}}) {
    if (weights.dtype != in.x.dtype) {
      kRnn.bad_type(name, " must have x's type ", in.x.dtype, " unless it is quantized, got ",
                    weights.dtype);
    }
  }
  return in.x.dtype;
}

std::int32_t size_in(std::string_view name, std::int64_t size, std::int64_t limit) {
  if (size > limit) kRnn.bad_value(name, " must be at most ", limit, ", got ", size);
  return static_cast<std::int32_t>(size);
}

/// How many sequences of a band each vector core can keep the states of.
std::int64_t sequences_in_ub(const RnnTiling& tiling, const Device& device) {
  const bool quantized = tiling.operand == kernel::kInt8;
  // Two queues, the gates, and as much again to spare.
  const std::int64_t slices = (2 * kGates + 2 + 2 * kGates) * std::int64_t{tiling.pitch};
  const std::int64_t vectors = std::int64_t{quantized ? 3 : 1} * kGates * tiling.padded_units;
  const std::int64_t x = quantized ? round_up(tiling.inputs, 8) : 0;
  const std::int64_t left =
      device.ub_bytes / kFloatBytes - slices - vectors - x - kernel::kReducerFloats;
  if (left < 2L * tiling.padded_units) {
    kRnn.bad_value("the bias, the scales and one sequence's state must fit UB, got H = ",
                   tiling.units, " and I = ", tiling.inputs);
  }
  return left / (2L * tiling.padded_units);
}

/// weight_hidden is on the path from one step to the next, so it has the first claim.
void share_l1(RnnTiling& tiling, std::int64_t size, const Device& device) {
  const auto band_bytes = [&](std::int64_t depth) {
    return round_up(kFractalRows * depth * size, kernel::kFractalBytes);
  };
  const std::int64_t square = size == 1 ? 2 * kFractalRows : kFractalRows;
  const auto weight_bytes = [&](std::int64_t depth) {
    return round_up(depth, square) * round_up(std::int64_t{kGates} * tiling.units, square) * size;
  };
  const std::int64_t rows =
      std::max(band_bytes(tiling.inputs), tiling.parts * band_bytes(tiling.units));
  const std::int64_t left = device.l1_bytes - 2 * rows;
  const std::int64_t beside_tiles = left - 2L * kernel::kCubeTileBytes;
  const bool both = weight_bytes(tiling.inputs) + weight_bytes(tiling.units) <= left;
  if (!both && beside_tiles < 0) {
    kRnn.bad_value("16 rows of x and of h must fit L1 beside two tiles of weights, got I = ",
                   tiling.inputs, " and H = ", tiling.units);
  }
  const bool hidden = both || weight_bytes(tiling.units) <= beside_tiles;
  tiling.l1_rows_bytes = static_cast<std::int32_t>(rows);
  tiling.keeps_hidden = hidden ? 1 : 0;
  tiling.keeps_input = both || (!hidden && weight_bytes(tiling.inputs) <= beside_tiles) ? 1 : 0;
}

kernel::RnnPlaces places_for(const RnnTiling& tiling, std::int64_t size) {
  const bool quantized = tiling.operand == kernel::kInt8;
  const std::int64_t columns = quantized ? std::int64_t{kGates} * tiling.units : 0;
  const std::int64_t rows = tiling.band_rows;
  kernel::RnnPlaces at{};
  at.weight_scales = round_up((tiling.inputs + tiling.units) * columns, kLineBytes);
  at.shared_bytes = at.weight_scales + round_up(2 * columns * kFloatBytes, kLineBytes);
  at.quantized_x = round_up(tiling.parts * rows * tiling.units * size, kLineBytes);
  at.sums = at.quantized_x + (quantized ? round_up(2 * rows * tiling.inputs, kLineBytes) : 0);
  at.core_bytes = at.sums + round_up(3 * rows * tiling.sums_stride * kFloatBytes, kLineBytes);
  return at;
}

}  // namespace

void dynamic_rnn_v2(const DynamicRnnV2Inputs& in, const DynamicRnnV2Results<Tensor>& out,
                    const DynamicRnnV2Options& options, const Device& device) {
  const DynamicRnnV2Results<TensorType> types = infer_dynamic_rnn_v2(in, options);
  if (device.chip->l1_bytes == 0) {
    kRnn.bad_value("the ", device.chip->name,
                   " lacks the vector cores that must run beside a Cube core");
  }
  const DType operand = operand_of(in, options);
  if (const DType type = in.seq_length.dtype;
      in.seq_length && type != DType::kInt32 && type != DType::kInt64) {
    kRnn.bad_type("seq_length must be int32 or int64, got ", type);
  }
  Call call(kRnn, device, 0,
            {{"x", in.x},
             {"weight_input", in.weight_input},
             {"weight_hidden", in.weight_hidden},
             {"b", in.b},
             {"seq_length", in.seq_length},
             {"init_h", in.init_h},
             {"init_c", in.init_c}},
            {{"y", out.y, types.y},
             {"output_h", out.output_h, types.output_h},
             {"output_c", out.output_c, types.output_c},
             {"i", out.i, types.i},
             {"j", out.j, types.j},
             {"f", out.f, types.f},
             {"o", out.o, types.o},
             {"tanhc", out.tanhc, types.tanhc}});
  if (device.cores < kernel::kVectorCores) {
    kRnn.bad_value("cores must be at least 2, which make one AI core, got ", device.cores);
  }
  size_in("l1_bytes", device.l1_bytes, device.chip->l1_bytes);

  RnnTiling tiling{};
  tiling.batch = in.x.shape[1];
  tiling.steps = size_in("T", in.x.shape[0], kernel::kMaxWidth);
  // Nd2NzParams counts a row's elements in 16 bits.
  tiling.inputs = size_in("I", in.x.shape[2], UINT16_MAX);
  tiling.units = size_in("H", in.weight_hidden.shape[0], UINT16_MAX / kGates);
  tiling.padded_units = static_cast<std::int32_t>(round_up(tiling.units, kernel::kLanes));
  tiling.pitch =
      static_cast<std::int32_t>(std::min<std::int64_t>(tiling.padded_units, kSliceUnits));
  tiling.sums_stride =
      static_cast<std::int32_t>(round_up(std::int64_t{kGates} * tiling.units, kFractalRows));
  tiling.operand = storage_of(TensorType{operand, {}});
  tiling.parts = operand == DType::kFloat16 ? 2 : operand == DType::kBFloat16 ? 3 : 1;
  tiling.candidate = options.gate_order == "ijfo" ? 1 : 2;
  tiling.forget_gate = 3 - tiling.candidate;
  tiling.reverse = options.direction == Direction::kReverse ? 1 : 0;
  tiling.forget_bias = static_cast<float>(options.forget_bias);
  tiling.x = storage_of(in.x);
  tiling.weight_input = storage_of(in.weight_input);
  tiling.weight_hidden = storage_of(in.weight_hidden);
  tiling.b = storage_of(in.b);
  tiling.seq_length = storage_of(in.seq_length);
  tiling.init_h = storage_of(in.init_h);
  tiling.init_c = storage_of(in.init_c);
  tiling.gates = storage_of(types.i);

  // A band has a sequence for each vector core before another AI core is used.
  const std::int64_t ai_cores = device.cores / kernel::kVectorCores;
  const std::int64_t even_share =
      std::max<std::int64_t>(ceil_div(tiling.batch, ai_cores), kernel::kVectorCores);
  tiling.band_rows = static_cast<std::int32_t>(std::min<std::int64_t>(
      {even_share, kFractalRows, kernel::kVectorCores * sequences_in_ub(tiling, device)}));
  share_l1(tiling, size_of(operand), device);
  tiling.places = places_for(tiling, size_of(operand));
  const std::int64_t cores = std::min(ai_cores, ceil_div(tiling.batch, tiling.band_rows));
  call.launch(
      tiling, Strategy::kSequences, static_cast<int>(cores),
      static_cast<std::size_t>(tiling.places.shared_bytes + cores * tiling.places.core_bytes));
}

}  // namespace onepass::ascend
