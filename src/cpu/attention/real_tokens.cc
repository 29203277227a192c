// real_tokens: the keys that attention's index of a mask keeps.

#include "cpu/attention/mask_index.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"

namespace onepass {
namespace {

/// One element of a bool [B, S], either of whose axes may broadcast.
std::byte& flag_at(const ConstTensor& flags, std::int64_t sequence, std::int64_t token) {
  const auto offset = [&](int axis, std::int64_t index) {
    return flags.shape[axis] == 1 ? 0 : index * flags.stride(axis);
  };
  return bytes_of(flags)[offset(0, sequence) + offset(1, token)];
}

/// Whether a real token sees no key, and yet weighs them all by their finite terms.
bool needs_every_key(const MaskIndex& index, const QueryBlock& all, const Tensor& y,
                     std::int64_t sequence) {
  for (std::int64_t query = 0; query < all.queries; ++query) {
    if (flag_at(y, sequence, query) == std::byte{0}) continue;
    for (std::int64_t head = 0; head < all.heads; ++head) {
      const cpu::Sight& sight = index.sight(all, head, query);
      if (sight.count == 0 && sight.has_finite) return true;
    }
  }
  return false;
}

}  // namespace

void real_tokens(const RealTokensInputs& in, const Tensor& y, const Context& context) {
  const TensorType type = infer_real_tokens(in);
  kRealTokens.memory({{"mask", in.mask}, {"wanted", in.wanted}}, {{"y", y, type, false}}, context);
  if (in.mask.shape.elements() == 0 && type.shape.elements() > 0) {
    kRealTokens.bad_value("mask must have a head and a query, got ", in.mask.shape);
  }
  const Shape mask = four_axes(in.mask.shape);
  const std::int64_t heads = mask[1];
  const std::int64_t keys = type.shape[1];
  // A row that all queries share stands for each token's own.
  const std::int64_t queries = mask[2] == 1 ? keys : mask[2];
  // The index holds one sequence at a time.
  const AttentionShape shape{true, 1, queries, keys, heads, heads, 1, 1, {}};
  const QueryBlock all{0, 0, queries, keys, 0, queries, 0, heads};
  AttentionInputs one{.mask = in.mask};
  MaskIndex index(one, shape);
  Arena counter;
  if (type.shape.elements() > 0) index.allocate(counter);

  const FloatMode mode;
  const Plan plan{Strategy::kSequences, 1, scratch_size(counter.used())};
  launch(kRealTokens, in.mask, plan, context, [&](std::byte* scratch) {
    if (type.shape.elements() == 0) return;
    Arena arena(scratch);
    index.allocate(arena);
    for (std::int64_t sequence = 0; sequence < type.shape[0]; ++sequence) {
      if (sequence < mask[0]) {
        if (mask[0] > 1) one.mask = slice_of(in.mask, sequence, 1);
        index.clear();
        index.scan(all);
      }
      for (std::int64_t token = 0; token < keys; ++token) {
        const bool is_wanted = in.wanted && flag_at(in.wanted, sequence, token) != std::byte{0};
        flag_at(y, sequence, token) =
            static_cast<std::byte>(is_wanted || index.is_seen(all, token));
      }
      if (!needs_every_key(index, all, y, sequence)) continue;
      for (std::int64_t token = 0; token < keys; ++token)
        flag_at(y, sequence, token) = std::byte{1};
    }
  });
}

}  // namespace onepass
