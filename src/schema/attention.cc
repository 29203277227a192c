// attention and real_tokens: their checks, and their table entries.

#include "schema/attention.h"

#include <algorithm>

#include "base/strided.h"
#include "schema/table.h"

namespace onepass {
namespace {

/// It keeps the arithmetic on the scratch's size within 64 bits.
constexpr std::int64_t kLargestHead = std::int64_t{1} << 31;

/// Checks one of q, k and v. Returns its sizes as [sequences, tokens, head size].
Shape sizes_of(Argument argument, std::string_view count_name, std::int64_t heads) {
  const auto& [name, tensor] = argument;
  const Shape& shape = tensor.shape;
  kAttention.rows(argument);
  if (!shape.has_rank()) return {kUnknown, kUnknown, kUnknown};
  if (shape.rank() < 2 || shape.rank() > 4) {
    kAttention.bad_value(name, " must be [T, H * D], [B, S, H * D] or [B, S, H, D], got ", shape);
  }
  std::int64_t depth = shape[-1];
  if (shape.rank() == 4) {
    kAttention.matches(argument, shape.with(2, heads));
  } else if (depth != kUnknown) {
    if (depth % heads != 0) {
      kAttention.bad_value(count_name, " must divide the ", depth, " columns of ", name, ", got ",
                           heads);
    }
    depth /= heads;
  }
  if (depth == 0 || depth > kLargestHead) {
    kAttention.bad_value("the head size of ", name, " must be from 1 to 2^31, got ", depth);
  }
  return shape.rank() == 2 ? Shape{kUnknown, shape[0], depth} : Shape{shape[0], shape[1], depth};
}

std::int64_t common(std::string_view what, std::int64_t a, std::int64_t b) {
  if (a != b && a != kUnknown && b != kUnknown) kAttention.bad_value(what, ", got ", a, " and ", b);
  return std::max(a, b);
}

void check_options(const AttentionOptions& options) {
  if (options.num_heads < 1) {
    kAttention.bad_value("num_heads must be at least 1, got ", options.num_heads);
  }
  const int shared = options.num_kv_heads;
  if (shared < 0 || (shared > 0 && options.num_heads % shared != 0)) {
    kAttention.bad_value("num_kv_heads must divide num_heads, which is ", options.num_heads,
                         ", got ", shared);
  }
  kAttention.finite("scale", options.scale.value_or(1));
  kAttention.finite("softcap", options.softcap);
  if (options.softcap < 0)
    kAttention.bad_value("softcap must not be negative, got ", options.softcap);
}

/// Nothing if no rank is known.
std::optional<bool> is_packed(const AttentionInputs& in) {
  std::optional<bool> packed;
  for (const Shape& shape : {in.q.shape, in.k.shape, in.v.shape}) {
    if (!shape.has_rank()) continue;
    if (packed && *packed != (shape.rank() == 2)) {
      kAttention.bad_value("q, k and v must be all packed or all batched, got ", in.q.shape, ", ",
                           in.k.shape, " and ", in.v.shape);
    }
    packed = shape.rank() == 2;
  }
  return packed;
}

void check_mask(const Checker& check, const ConstTensor& mask, const Shape& shape) {
  if (mask.dtype > DType::kBFloat16 && mask.dtype != DType::kBool) {
    check.bad_type("mask must be bool, float32, float16 or bfloat16, got ", mask.dtype);
  }
  if (mask) check.broadcasts({"mask", TensorType{DType::kFloat32, mask.shape}}, shape);
}

/// The positions that a bias or a mask has room for.
std::int64_t positions_in(const Shape& terms) {
  std::int64_t room = INT64_MAX;
  for (int axis = -1; axis >= -std::min(terms.rank(), 2); --axis) {
    if (terms[axis] != 1) room = std::min(room, terms[axis]);
  }
  return room;
}

void check_positions(const AttentionInputs& in, std::int64_t longest) {
  for (const auto& [name, terms] : {Argument{"bias", in.bias}, Argument{"mask", in.mask}}) {
    if (!terms) continue;
    const std::int64_t room = positions_in(terms.shape);
    if (!in.positions && longest > room) {
      kAttention.bad_value("the last two axes of ", name, " must cover the longest sequence, of ",
                           longest, " tokens, got ", terms.shape);
    }
    for (std::int64_t i = 0; in.positions.data != nullptr && i < in.positions.shape[0]; ++i) {
      const std::int64_t position = integer_at(in.positions, i);
      if (position < 0 || position >= room) {
        kAttention.bad_value("positions[", i, "] must index the last two axes of ", name,
                             ", which is ", terms.shape, ", got ", position);
      }
    }
  }
}

TensorType infer_tokens(const RealTokensInputs& in, const table::NoOptions& /*options*/) {
  return infer_real_tokens(in);
}

void run_tokens(const RealTokensInputs& in, const Tensor& y, const table::NoOptions& /*options*/,
                const Context& context) {
  real_tokens(in, y, context);
}

}  // namespace

AttentionShape check_attention(const AttentionInputs& in, const AttentionOptions& options) {
  const Checker& check = kAttention;
  check_options(options);
  const std::int64_t heads = options.num_heads;
  const std::int64_t kv_heads = options.num_kv_heads == 0 ? heads : options.num_kv_heads;
  const std::string_view kv_name = options.num_kv_heads == 0 ? "num_heads" : "num_kv_heads";
  const Shape q = sizes_of({"q", in.q}, "num_heads", heads);
  const Shape k = sizes_of({"k", in.k}, kv_name, kv_heads);
  const Shape v = sizes_of({"v", in.v}, kv_name, kv_heads);
  const std::optional<bool> packed = is_packed(in);
  const std::int64_t depth = common("q and k must have the same head size", q[2], k[2]);
  std::int64_t sequences = common("q and k must have as many sequences", q[0], k[0]);
  sequences = common("k and v must have as many sequences", sequences, v[0]);
  std::int64_t keys = common("k and v must have as many tokens", k[1], v[1]);
  std::int64_t queries = q[1];
  const bool ragged = in.lengths || in.positions;
  if (ragged) {
    queries = common("with lengths or positions, q and k must have as many tokens", queries, keys);
  }
  check.integers({"lengths", in.lengths});
  check.integers({"positions", in.positions});
  if (in.positions && !((in.bias || in.mask) && packed.value_or(true))) {
    check.bad_value("positions need a bias or a mask, and packed sequences");
  }
  queries = check.matches({"positions", in.positions}, {queries})[0];
  keys = ragged ? queries : keys;
  sequences = check.matches({"lengths", in.lengths}, {sequences})[0];
  if (packed.value_or(false) && !in.lengths) sequences = 1;
  const Shape scores{sequences, heads, ragged ? kUnknown : queries, ragged ? kUnknown : keys};
  check.broadcasts({"bias", in.bias}, scores);
  check_mask(check, in.mask, scores);

  const bool joins_heads = in.q.shape.rank() < 4 && v[2] != kUnknown;
  Shape y = in.q.shape.with(-1, joins_heads ? heads * v[2] : v[2]);
  y = packed.value_or(false) ? y.with(0, queries) : y.with(0, sequences).with(1, queries);
  if (y.rank() == 4) y = y.with(2, heads);
  return {packed.value_or(false), sequences, queries, keys, heads, kv_heads, depth, v[2],
          {in.q.dtype, y}};
}

SequenceTotals check_sequences(const AttentionInputs& in, const AttentionShape& shape) {
  if (in.lengths.data == nullptr && !(in.lengths && shape.sequences == 0)) {
    if (in.positions) check_positions(in, 0);
    const auto sequences = static_cast<double>(shape.packed ? 1 : shape.sequences);
    return {shape.queries,
            sequences * static_cast<double>(shape.queries) * static_cast<double>(shape.keys)};
  }
  SequenceTotals totals{};
  std::int64_t tokens = 0;
  for (std::int64_t index = 0; index < shape.sequences; ++index) {
    const std::int64_t length = integer_at(in.lengths, index);
    if (length < 0 || length > shape.queries) {
      kAttention.bad_value("lengths[", index, "] must be from 0 to the ", shape.queries,
                           " tokens of q, got ", length);
    }
    tokens = std::min(tokens + length, INT64_MAX / 2);
    totals.longest = std::max(totals.longest, length);
    totals.pairs += static_cast<double>(length) * static_cast<double>(length);
  }
  if (shape.packed && tokens != shape.queries) {
    kAttention.bad_value("lengths must add up to the ", shape.queries, " tokens of q, got ",
                         tokens);
  }
  check_positions(in, totals.longest);
  return totals;
}

TensorType infer_attention(const AttentionInputs& in, const AttentionOptions& options) {
  return check_attention(in, options).y;
}

Shape four_axes(const Shape& shape) {
  if (!shape.has_rank()) return {kUnknown, kUnknown, kUnknown, kUnknown};
  const auto size = [&](int axis) { return -axis > shape.rank() ? 1 : shape[axis]; };
  return {size(-4), size(-3), size(-2), size(-1)};
}

TensorType infer_real_tokens(const RealTokensInputs& in) {
  kRealTokens.required({"mask", in.mask});
  if (in.mask.shape.rank() > 4) {
    kRealTokens.bad_value("mask must broadcast to [B, H, S, S], got ", in.mask.shape);
  }
  const Shape mask = four_axes(in.mask.shape);
  check_mask(kRealTokens, in.mask, mask.with(2, mask[3] == 1 ? kUnknown : mask[3]));
  if (!in.wanted) return {DType::kBool, {mask[0], mask[3]}};
  if (in.wanted.dtype != DType::kBool) {
    kRealTokens.bad_type("wanted must be bool, got ", in.wanted.dtype);
  }
  const Shape wanted = kRealTokens.matches({"wanted", in.wanted}, {kUnknown, kUnknown});
  const auto both = [&](std::int64_t a, std::int64_t b) {
    if (a == 1 || b == 1) return a == 1 ? b : a;
    if (a != b && a != kUnknown && b != kUnknown) {
      kRealTokens.bad_value("wanted must be [B, S] for a mask of ", in.mask.shape, ", got ",
                            wanted);
    }
    return std::max(a, b);
  };
  const std::int64_t tokens = both(mask[3], wanted[1]);
  if (wanted[1] != 1) both(mask[2], wanted[1]);
  return {DType::kBool, {both(mask[0], wanted[0]), tokens}};
}

namespace table {

std::vector<Operator> attention_operators() {
  using Input = AttentionInputs;
  using Option = AttentionOptions;
  return {{.name = "attention",
           .parameters = {{"q", &Input::q, Need::kRequired},
                          {"k", &Input::k, Need::kRequired, Role::kKeys},
                          {"v", &Input::v, Need::kRequired, Role::kKeys},
                          {"lengths", &Input::lengths, Role::kLengths},
                          {"bias", &Input::bias},
                          {"positions", &Input::positions, Role::kLengths},
                          {"num_heads", &Option::num_heads, Need::kRequired},
                          {"num_kv_heads", &Option::num_kv_heads},
                          {"scale", &Option::scale},
                          {"causal", &Option::causal},
                          {"mask", &Input::mask},
                          {"softcap", &Option::softcap},
                          {"quantize", &Option::quantize}},
           .outputs = {{"y"}},
           .functions = functions_of<infer_attention, attention>(),
           .independent = Independent::kNothing,
           .resized_axes = 1},
          {.name = "real_tokens",
           .parameters = {{"mask", &RealTokensInputs::mask, Need::kRequired},
                          {"wanted", &RealTokensInputs::wanted}},
           .outputs = {{"y"}},
           .functions = functions_of<infer_tokens, run_tokens>(),
           .independent = Independent::kNothing}};
}

}  // namespace table
}  // namespace onepass
