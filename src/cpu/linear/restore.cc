#include "schema/restore.h"

#include <algorithm>
#include <cstring>

#include "base/strided.h"
#include "cpu/gemm/int4.h"
#include "cpu/linear/packed_linear.h"
#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/line.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

/// Nanoseconds on one core.
constexpr double kPerRestored = 1;
constexpr std::int64_t kRestoredAtOnce = 16;

struct StoredRow {
  const std::byte* numbers;
  const float* scale;
};

/// `out` is a matrix. row_at(index, room) may use the room for a row's numbers. repeats(index) says
/// whether a row equals the one before it, as those of padding do.
template <class Repeats, class RowAt>
void restore(const Checker& check, const float* smooth, bool rotates, const Tensor& out,
             const Context& context, const Repeats& repeats, const RowAt& row_at) {
  const std::int64_t rows = out.shape[0];
  const std::int64_t depth = out.shape[1];
  const std::int64_t room = round_up(depth, cpu::kLongestChunk);
  const FloatMode mode;
  const int tasks = task_count(context, kPerRestored * static_cast<double>(rows * depth));
  launch(
      check, out, {Strategy::kNormal, tasks, scratch_size(9 * room * tasks)}, context,
      [&](std::byte* scratch) {
        parallel_for(
            context, tasks, ceil_div(rows, kRestoredAtOnce), [&](int task, std::int64_t piece) {
              auto* const first = reinterpret_cast<float*>(scratch + 9 * room * task);
              float* const second = first + room;
              const cpu::Operand factors =
                  smooth == nullptr ? cpu::Operand{} : cpu::float_rows(smooth);
              const std::int64_t end = std::min(rows, (piece + 1) * kRestoredAtOnce);
              for (std::int64_t index = piece * kRestoredAtOnce; index < end; ++index) {
                const Line to(out, index * out.stride(0) * size_of(out.dtype));
                if (index % kRestoredAtOnce != 0 && repeats(index)) {
                  to.write(depth, first);
                  continue;
                }
                const StoredRow row = row_at(index, reinterpret_cast<std::byte*>(second + room));
                const cpu::Operand numbers{const_cast<std::byte*>(row.numbers), 0, 0, DType::kInt8,
                                           false};
                cpu::dequantize(
                    {numbers, QuantType::kInt8, cpu::float_rows(row.scale), cpu::float_rows(first)},
                    {1, depth});
                // The rotation is its own inverse.
                cpu::smooth_and_rotate({cpu::float_rows(first), {}, {}, rotates}, depth, second);
                cpu::smooth_and_rotate({cpu::float_rows(second), {}, factors, false}, depth, first);
                to.write(depth, first);
              }
            });
      });
}

}  // namespace

void look_up(const PackedLinear& layer, const ConstTensor& indices, const Tensor& out,
             const Context& context) {
  const std::int64_t count = layer.shape()[0];
  kLookUp.integers({"indices", indices});
  kLookUp.matches({"indices", indices}, {kUnknown});
  kLookUp.floating("out", out.dtype);
  const TensorType type{out.dtype, {indices ? indices.shape[0] : count, layer.shape()[1]}};
  kLookUp.memory({{"indices", indices}}, {{"out", out, type, false}}, context);
  for (std::int64_t place = 0; indices && place < indices.shape[0]; ++place) {
    const std::int64_t index = integer_at(indices, place);
    if (index >= 0 && index < count) continue;
    kLookUp.bad_value("index out of range: the table has ", count, " rows, got ", index);
  }
  const cpu::Panels& panels = layer.panels();
  restore(
      kLookUp, layer.smooth_scale(), layer.rotates(), out, context,
      [&](std::int64_t place) {
        return indices && integer_at(indices, place) == integer_at(indices, place - 1);
      },
      [&](std::int64_t place, std::byte* room) {
        const std::int64_t row = indices ? integer_at(indices, place) : place;
        const std::byte* from =
            panels.data + row / cpu::kPanel * panels.stride + row % cpu::kPanel * 4;
        for (std::int64_t first = 0; first < panels.depth / (panels.is_int4 ? 2 : 1);
             first += 4, from += 4 * cpu::kPanel) {
          std::uint32_t quad = 0;
          std::memcpy(&quad, from, sizeof(quad));
          quad = panels.is_int4 ? from_panel_order(quad) : quad ^ 0x80808080U;
          std::memcpy(room + first, &quad, sizeof(quad));
        }
        if (panels.is_int4) widen_int4(room, panels.depth);
        return StoredRow{room, panels.scales + row};
      });
}

TensorType infer_restore_rows(const StoredRows& in, DType dtype) {
  const Checker& check = kRestoreRows;
  const auto has_type = [&](Argument argument, DType wanted) {
    check.required(argument);
    if (argument.tensor.dtype == wanted) return;
    check.bad_type(argument.name, " must be ", wanted, ", got ", argument.tensor.dtype);
  };
  has_type({"y", in.weight}, DType::kInt8);
  has_type({"scale", in.weight_scale}, DType::kFloat32);
  has_type({"smooth_scale", in.smooth_scale}, DType::kFloat32);
  const Shape& shape = in.weight.shape;
  if (shape.has_rank()) {
    if (shape.rank() == 0 || shape[-1] == 0) check.bad_value("y must be rows, got ", shape);
    check.matches({"scale", in.weight_scale}, shape.slice(0, shape.rank() - 1));
    check.matches({"smooth_scale", in.smooth_scale}, {shape[-1]});
  }
  return {check.result_dtype(dtype, DType::kFloat32), shape};
}

void restore_rows(const StoredRows& in, const Tensor& out, const Context& context) {
  const TensorType type = infer_restore_rows(in, out.dtype);
  kRestoreRows.memory(
      {{"y", in.weight}, {"scale", in.weight_scale}, {"smooth_scale", in.smooth_scale}},
      {{"out", out, type, false}}, context);
  const std::int64_t depth = type.shape[-1];
  restore(
      kRestoreRows, static_cast<const float*>(in.smooth_scale.data), true,
      {out.data, out.dtype, {type.shape.elements() / depth, depth}}, context,
      [&](std::int64_t row) {
        const std::byte* const numbers = bytes_of(in.weight) + row * depth;
        const std::byte* const scale = bytes_of(in.weight_scale) + row * 4;
        return std::equal(scale - 4, scale, scale) && std::equal(numbers - depth, numbers, numbers);
      },
      [&](std::int64_t row, std::byte* /*room*/) {
        return StoredRow{bytes_of(in.weight) + row * depth,
                         static_cast<const float*>(in.weight_scale.data) + row};
      });
}

}  // namespace onepass
