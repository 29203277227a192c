// rotary's plan: it shares out the tokens.

#include "schema/rotary.h"

#include <algorithm>

#include "cpu/rotary/rotary_kernels.h"
#include "cpu/rotary/rotary_tables.h"
#include "cpu/simd/line.h"
#include "runtime/buffer.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

constexpr std::int64_t kTokensPerPiece = 16;

/// One call, whose arguments have been checked.
class RotaryCall {
 public:
  RotaryCall(const RotaryInputs& in, const Tensor& y, const RotaryShape& shape, bool interleaved)
      : in_(in),
        y_(y),
        shape_(shape),
        tables_{in.cos, in.sin, shape.rotated, interleaved},
        is_staged_(in.x.stride(-1) != 1 || y.stride(-1) != 1) {}

  std::int64_t task_floats() const {
    const std::int64_t row = is_staged_ ? shape_.heads * shape_.rotated : 0;
    return round_up(tables_.scratch_floats() + row, kCacheLine);
  }

  /// `ends` has the end of each sequence, if there are lengths.
  void run(std::int64_t token, const std::int64_t* ends, float* scratch) const {
    std::int64_t sequence = token / shape_.tokens;
    std::int64_t position = token % shape_.tokens;
    const cpu::Operand from = heads_of(in_.x, sequence, position);
    const cpu::Operand to = heads_of(y_, sequence, position);
    if (in_.lengths) {
      sequence = std::upper_bound(ends, ends + shape_.sequences, token) - ends;
      position = token - (sequence == 0 ? 0 : ends[sequence - 1]);
    }
    if (in_.positions) position = integer_at(in_.positions, token);

    const auto [heads, rotated] = cpu::Extent{shape_.heads, shape_.rotated};
    if (is_staged_) {
      float* const row = scratch + tables_.scratch_floats();
      const cpu::Operand staged = cpu::float_rows(row, rotated);
      Line(in_.x, from.data - bytes_of(in_.x)).read({heads, rotated}, from.stride, row, rotated);
      tables_.rotate(sequence, position, staged, staged, heads, scratch);
      Line(y_, to.data - bytes_of(y_)).write({heads, rotated}, to.stride, row, rotated);
    } else {
      tables_.rotate(sequence, position, from, to, heads, scratch);
    }
    if (rotated < shape_.depth && from.data != to.data) {
      copy_plane(unrotated(in_.x, from), unrotated(y_, to), heads, shape_.depth - rotated,
                 size_of(y_.dtype));
    }
  }

 private:
  /// The heads of one token. Their columns have the tensor's stride.
  cpu::Operand heads_of(const ConstTensor& x, std::int64_t sequence, std::int64_t token) const {
    const std::int64_t size = size_of(x.dtype);
    const std::int64_t offset =
        shape_.packed ? token * x.stride(0) : sequence * x.stride(0) + token * x.stride(1);
    const std::int64_t stride = x.shape.rank() == 4 ? x.stride(2) : x.stride(-1) * shape_.depth;
    return {bytes_of(x) + offset * size, stride * size, 0, x.dtype, false};
  }

  Plane unrotated(const ConstTensor& x, const cpu::Operand& heads) const {
    const std::int64_t stride = x.stride(-1) * size_of(x.dtype);
    return {heads.data + shape_.rotated * stride, heads.stride, stride};
  }

  const RotaryInputs& in_;
  const ConstTensor y_;
  const RotaryShape& shape_;
  RotaryTables tables_;
  bool is_staged_;
};

}  // namespace

void RotaryTables::read(std::int64_t sequence, std::int64_t position, float* scratch) const {
  const auto expand = [&](const ConstTensor& table, float* entries) {
    const auto along = [&](int axis, std::int64_t index) {
      return table.shape[axis] == 1 ? 0 : index * table.stride(axis);
    };
    const std::int64_t offset =
        table.shape.rank() == 3 ? along(0, sequence) + along(1, position) : along(0, position);
    const std::int64_t width = table.shape[-1];
    Line(table, offset * size_of(table.dtype)).read(width, entries);
    if (width == rotated) return;
    if (interleaved) {
      for (std::int64_t column = rotated - 1; column > 0; --column) {
        entries[column] = entries[column / 2];
      }
    } else {
      std::copy_n(entries, width, entries + width);
    }
  };
  expand(cos, scratch);
  expand(sin, scratch + rotated);
}

void RotaryTables::rotate(std::int64_t sequence, std::int64_t position, const cpu::Operand& from,
                          const cpu::Operand& to, std::int64_t heads, float* scratch) const {
  read(sequence, position, scratch);
  (interleaved ? cpu::rotate_neighbours : cpu::rotate_halves)(
      from, to, {heads, rotated}, cpu::float_rows(scratch), cpu::float_rows(scratch + rotated));
}

void rotary(const RotaryInputs& in, const Tensor& y, const RotaryOptions& options,
            const Context& context) {
  const RotaryShape shape = check_rotary(in, options);
  const TensorType type{in.x.dtype, in.x.shape};
  kRotary.memory({{"x", in.x}}, {{"y", y, type}}, context);
  kRotary.memory(
      {{"cos", in.cos}, {"sin", in.sin}, {"positions", in.positions}, {"lengths", in.lengths}},
      {{"y", y, type, false}}, context);
  check_rotary_positions(in, shape);

  const FloatMode mode;
  const RotaryCall call(in, y, shape, options.interleaved);
  const std::int64_t tokens = (shape.packed ? 1 : shape.sequences) * shape.tokens;
  const int tasks = task_count(context, kPerRotated * static_cast<double>(type.shape.elements()));
  const std::int64_t task_floats = tokens == 0 ? 0 : call.task_floats();
  std::int64_t* ends = nullptr;
  float* spaces = nullptr;
  const auto allocate_from = [&](std::byte* scratch) {
    Arena arena(scratch);
    ends = arena.take<std::int64_t>(in.lengths ? shape.sequences : 0);
    spaces = arena.take<float>(tasks * task_floats);
    return arena.used();
  };
  const Plan plan{Strategy::kNormal, tasks, scratch_size(allocate_from(nullptr))};
  launch(kRotary, in.x, plan, context, [&](std::byte* scratch) {
    allocate_from(scratch);
    for (std::int64_t index = 0, end = 0; in.lengths && index < shape.sequences; ++index) {
      end += integer_at(in.lengths, index);
      ends[index] = end;
    }
    parallel_for(context, tasks, ceil_div(tokens, kTokensPerPiece),
                 [&](int task, std::int64_t piece) {
                   const std::int64_t last = std::min(tokens, (piece + 1) * kTokensPerPiece);
                   for (std::int64_t token = piece * kTokensPerPiece; token < last; ++token) {
                     call.run(token, ends, spaces + task * task_floats);
                   }
                 });
  });
}

}  // namespace onepass
