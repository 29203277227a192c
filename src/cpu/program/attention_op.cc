// Attention over the sequences of a run.

#include <utility>

#include "base/strided.h"
#include "cpu/attention/attention_call.h"
#include "cpu/program/graph.h"

namespace onepass::program {
namespace {

/// Some sequences of a bias or a mask, whose axis for them may be missing, or broadcast.
ConstTensor terms_of(const Batch& batch, std::optional<int> operand, Range sequences) {
  if (!operand) return {};
  const ConstTensor& terms = batch.operand(*operand);
  const bool is_shared = terms.shape.rank() != 4 || terms.shape[0] == 1;
  return is_shared || sequences.count == batch.sequences()
             ? terms
             : slice_of(terms, sequences.first, sequences.count);
}

/// Some sequences of a value, or only their type if it is absent.
Tensor rows_of(const Batch& batch, Range sequences, const cpu::Operand& value, std::int64_t width) {
  const std::int64_t stride = value.stride / 4;
  if (batch.is_packed()) {
    return {value.data, DType::kFloat32, {batch.rows_of(sequences).count, width}, {stride, 1}};
  }
  return {value.data,
          DType::kFloat32,
          {sequences.count, batch.longest(), width},
          {batch.longest() * stride, stride, 1}};
}

class AttentionOp final : public SequenceOp {
 public:
  AttentionOp(const Traits& own, const Attention& step, std::string name)
      : SequenceOp(own), step_(step), name_(std::move(name)) {}

  void check(const Batch& batch) const override {
    const Checker check(name_);
    for (const auto& [name, source] : {std::pair{"k", step_.k}, std::pair{"v", step_.v}}) {
      if (!std::holds_alternative<int>(source)) continue;
      const Argument cached{name, batch.operand(std::get<int>(source))};
      if (batch.is_packed()) check.bad_value(name, " is an operand, so rows must be batched");
      check.required(cached);
      check.floats(cached, {batch.sequences(), step_.num_kv_heads, kUnknown, head_size()});
    }
    try {
      const AttentionInputs in = inputs(batch, {0, batch.sequences()}, {});
      check_sequences(in, check_attention(in, options_of(step_)));
    } catch (const Error& error) {
      fail(error.kind(), name_, ": ", error.what());
    }
  }

  double work(const Batch& batch, std::int64_t sequence) const override {
    const std::int64_t queries = batch.rows_of({sequence, 1}).count;
    const int* const cached = std::get_if<int>(&step_.k);
    const std::int64_t keys = cached != nullptr ? batch.operand(*cached).shape[2] : queries;
    return attention_work({false,
                           1,
                           queries,
                           keys,
                           step_.num_heads,
                           step_.num_kv_heads,
                           head_size(),
                           traits.width / step_.num_heads,
                           {}},
                          {queries, static_cast<double>(queries) * static_cast<double>(keys)});
  }

  Scratch scratch_bytes(const Batch& batch, Range sequences, int members) const override {
    Scratch scratch;
    with_call(batch, sequences, {}, {}, members, [&](const AttentionCall& call) {
      scratch = {call.shared_bytes(), call.task_bytes()};
    });
    return scratch;
  }

  void run(const Tile& tile, Range sequences, const Team& team) const override {
    with_call(tile.batch, sequences, tile.in, tile.out[0], team.members, [&](AttentionCall& call) {
      const std::int64_t pieces = call.prepare(tile.scratch, team.share);
      // In a decoder the last queries have the most keys, so a team starts with them.
      team.share(pieces, [&](int member, std::int64_t piece) {
        call.run(team.members > 1 ? pieces - 1 - piece : piece, team.scratch_of(member));
      });
    });
  }

  static AttentionOptions options_of(const Attention& step) {
    return {step.num_heads, step.num_kv_heads, step.scale,
            step.causal,    step.softcap,      step.quantize};
  }

 private:
  using Values = std::array<cpu::Operand, kMostInputs>;

  std::int64_t head_size() const { return step_.q.width / step_.num_heads; }

  AttentionInputs inputs(const Batch& batch, Range sequences, const Values& values) const {
    std::size_t next = 0;
    const auto heads = [&](const std::variant<Columns, int>& source) -> ConstTensor {
      if (const auto* const columns = std::get_if<Columns>(&source)) {
        return rows_of(batch, sequences, values[next++], columns->width);
      }
      ConstTensor cached =
          slice_of(batch.operand(std::get<int>(source)), sequences.first, sequences.count);
      cached.shape = cached.shape.with(1, cached.shape[2]).with(2, cached.shape[1]);
      std::swap(cached.strides[1], cached.strides[2]);
      return cached;
    };
    AttentionInputs in{heads(step_.q), heads(step_.k), heads(step_.v)};
    in.lengths = slice_of(batch.in.lengths, sequences.first, sequences.count);
    in.bias = terms_of(batch, step_.bias, sequences);
    in.mask = terms_of(batch, step_.mask, sequences);
    const Range rows = batch.rows_of(sequences);
    if (in.bias || in.mask) in.positions = slice_of(batch.in.positions, rows.first, rows.count);
    return in;
  }

  /// The whole batch has passed the operator's checks, so none of them fails for a part.
  template <class Body>
  void with_call(const Batch& batch, Range sequences, const Values& values, const cpu::Operand& y,
                 int members, const Body& body) const {
    const AttentionInputs in = inputs(batch, sequences, values);
    const AttentionShape shape = check_attention(in, options_of(step_));
    std::int64_t longest = batch.in.lengths ? 0 : batch.longest();
    for (auto index = sequences.first; batch.in.lengths && index < sequences.end(); ++index) {
      longest = std::max(longest, batch.rows_of({index, 1}).count);
    }
    AttentionCall call(in, rows_of(batch, sequences, y, traits.width), options_of(step_), shape,
                       longest, members);
    body(call);
  }

  Attention step_;
  std::string name_;
};

}  // namespace

void lower(Builder& builder, const Attention& given) {
  Attention step = given;
  if (step.num_kv_heads == 0) step.num_kv_heads = step.num_heads;
  Op::Traits traits{.kind = Op::Kind::kAttention, .inputs = {builder.read("q", step.q)}};
  const auto type_of = [&](std::string_view name, const std::variant<Columns, int>& source) {
    if (const int* const operand = std::get_if<int>(&source)) {
      builder.operand(name, *operand);
      return TensorType{DType::kFloat32, {1, 1, kUnknown}};
    }
    const Columns& columns = traits.inputs.emplace_back(builder.read(name, std::get<0>(source)));
    return TensorType{DType::kFloat32, {1, 1, columns.width}};
  };
  const AttentionInputs types{TensorType{DType::kFloat32, {1, 1, step.q.width}},
                              type_of("k", step.k), type_of("v", step.v)};
  try {
    traits.width = check_attention(types, AttentionOp::options_of(step)).y.shape[-1];
  } catch (const Error& error) {
    fail(error.kind(), builder.step(), ": ", error.what());
  }
  if (traits.width == kUnknown) traits.width = step.q.width;
  if (step.mask) builder.operand("mask", *step.mask);
  if (step.bias) builder.operand("bias", *step.bias);
  const Columns y = builder.value(traits.width);
  traits.outputs = {
      {y.value, y.width == step.q.width ? std::optional<std::size_t>(0) : std::nullopt}};
  builder.emit<AttentionOp>(traits, step, builder.step());
  builder.yield(y);
}

}  // namespace onepass::program
