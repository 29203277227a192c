#include "cpu/rows/row_grid.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/message.h"

namespace onepass {
namespace {

std::int64_t scratch_stride(std::int64_t columns, int size) { return odd_lines(columns * size); }

}  // namespace

RowGrid::RowGrid(const Shape& shape, int axis) : shape_(shape), axis_(axis) {
  for (int i = 0; i < shape.rank(); ++i) (i < axis ? rows_ : columns_) *= shape[i];
  run_ = rows_;
}

Slot RowGrid::input(const ConstTensor& tensor, bool packed) {
  return add(tensor, Role::kInput, packed);
}

Slot RowGrid::output(const ConstTensor& tensor, bool packed) {
  for (Slot slot = 1; slot < count_; ++slot) {
    Member& member = members_[slot];
    if (member.role == Role::kParameter && member.data == tensor.data && tensor.data != nullptr) {
      copies_ = member.copied = true;
    }
  }
  return add(tensor, Role::kOutput, packed);
}

Slot RowGrid::parameter(const ConstTensor& tensor) { return add(tensor, Role::kParameter, false); }

Slot RowGrid::scalars(const ConstTensor& tensor) { return add(tensor, Role::kScalars, false); }

Slot RowGrid::add(const ConstTensor& tensor, Role role, bool packed) {
  const bool scalars = role == Role::kScalars;
  if (!tensor || rows_ == 0 || (columns_ == 0 && !scalars)) return kAbsent;
  if (count_ == kMaxSlots) {
    fail(Error::Kind::kValue, "a row operator takes at most ", kMaxSlots - 1, " tensors");
  }
  const Shape& shape = scalars || packed ? tensor.shape : shape_;
  Member& member = members_[count_];
  member.data = bytes_of(tensor);
  member.outer.append(tensor, shape, 0, axis_);
  member.inner.append(tensor, shape, axis_, shape.rank());
  member.dtype = tensor.dtype;
  member.role = role;
  member.size = size_of(tensor.dtype);
  member.shift = packed ? 1 : 0;
  member.bytes_per_column = scalars ? 0 : member.size;
  member.copied = !member.inner.is_dense(member.size);
  member.stream = false;
  run_ = std::min(run_, member.outer.run());
  copies_ |= member.copied;
  if (role == Role::kOutput) output_bytes_ += member.size;
  if (role < Role::kOutput && (rows_ == 1 || member.outer.inner_stride() != 0))
    input_bytes_ += member.size;
  return count_++;
}

void RowGrid::stream_outputs() {
  const std::span members(members_.data() + 1, count_ - 1);
  for (Member& member : members) {
    member.stream = member.role == Role::kOutput && !member.copied &&
                    std::ranges::count(members, member.data, &Member::data) == 1;
  }
}

std::int64_t RowGrid::scratch_bytes(cpu::Extent extent) const {
  std::int64_t bytes = 0;
  for (Slot slot = 1; copies_ && slot < count_; ++slot) {
    const Member& member = members_[slot];
    if (!member.copied) continue;
    bytes += (member.outer.inner_stride() == 0 ? 1 : extent.rows) *
             scratch_stride(extent.columns, member.size);
  }
  return bytes;
}

void RowGrid::open(Tile& tile, const Window& next, std::byte* scratch) const {
  tile.operands[kAbsent] = {};
  for (Slot slot = 1; slot < count_; ++slot) {
    const Member& member = members_[slot];
    cpu::Operand& operand = tile.operands[slot];
    const std::int64_t distance = member.outer.inner_stride();
    if (member.copied) {
      const std::int64_t stride = scratch_stride(tile.extent.columns, member.size);
      operand = {scratch, distance == 0 ? 0 : stride, 0, member.dtype, false};
      scratch += (distance == 0 ? 1 : tile.extent.rows) * stride;
      if (member.role != Role::kOutput) copy(member, tile, operand);
    } else {
      const auto offset = [&](const Window& window) {
        return member.outer.offset(window.row) +
               (window.column >> member.shift) * member.bytes_per_column;
      };
      const std::int64_t here = offset(tile);
      operand = {member.data + here, distance, offset(next) - here, member.dtype, member.stream};
    }
  }
}

void RowGrid::close(const Tile& tile) const {
  for (Slot slot = 1; copies_ && slot < count_; ++slot) {
    const Member& member = members_[slot];
    if (member.copied && member.role == Role::kOutput) copy(member, tile, tile[slot]);
  }
}

void RowGrid::copy(const Member& member, const Window& window, const cpu::Operand& buffer) {
  const std::int64_t rows = buffer.stride == 0 ? 1 : window.extent.rows;
  const std::int64_t first = window.column >> member.shift;
  const std::int64_t count = window.extent.columns >> member.shift;
  std::byte* const row = member.data + member.outer.offset(window.row);
  const Axes& inner = member.inner;
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t length = std::min(count - done, inner.run() - (first + done) % inner.run());
    const Plane tensor{row + inner.offset(first + done), member.outer.inner_stride(),
                       inner.inner_stride()};
    const Plane scratch{buffer.data + done * member.size, buffer.stride, member.size};
    const bool reads = member.role != Role::kOutput;
    copy_plane(reads ? tensor : scratch, reads ? scratch : tensor, rows, length, member.size);
    done += length;
  }
}

}  // namespace onepass
