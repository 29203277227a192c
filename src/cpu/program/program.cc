#include "cpu/program/program.h"

#include <algorithm>
#include <utility>

#include "base/overlap.h"
#include "cpu/program/execution.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"

namespace onepass::program {
namespace {

/// It keeps the arithmetic on the scratch's size within 64 bits.
constexpr std::int64_t kMostRows = std::int64_t{1} << 28;

void prepare(const Graph& graph, const Batch& batch) {
  try {
    for (const auto& op : graph.ops) op->prepare(batch);
  } catch (...) {
    for (const int index : graph.caches) batch.cache(index).truncate(batch.past(index));
    throw;
  }
}

}  // namespace

struct Program::Compiled {
  Compiled(std::span<const std::int64_t> widths, std::span<const Step> steps,
           std::span<const Result> results)
      : graph(lower(widths, steps, results)), layout(lay_out(graph)) {}

  Graph graph;
  Layout layout;
};

Program::Program(std::span<const std::int64_t> widths, std::span<const Step> steps,
                 std::span<const Result> results)
    : compiled_(share<Compiled>(kProgram.op(), widths, steps, results)) {}

std::int64_t Program::packed_bytes() const {
  std::int64_t bytes = 0;
  for (const Segment& segment : compiled_->layout.segments) bytes += segment.weights;
  return bytes;
}

std::vector<TensorType> Program::infer(std::span<const ConstTensor> rows) const {
  const Graph& graph = compiled_->graph;
  if (rows.size() != graph.inputs) {
    kProgram.bad_value("there must be ", graph.inputs, " row inputs, got ", rows.size());
  }
  const Shape& shape = rows[0].shape;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const Name name("rows", index);
    kProgram.rows({name, rows[index]});
    if (shape.rank() != 2 && shape.rank() != 3) {
      kProgram.bad_value("rows[0] must be [T, W] or [B, S, W], got ", shape);
    }
    kProgram.matches({name, rows[index]}, shape.with(-1, graph.widths[index]));
  }
  if (shape.slice(0, shape.rank() - 1).elements() > kMostRows) {
    kProgram.bad_value("rows[0] must have at most 2^28 rows, got ", shape);
  }
  std::vector<TensorType> types;
  types.reserve(graph.results.size());
  for (const Result& result : graph.results) {
    types.push_back(
        {result.in_float32 ? DType::kFloat32 : rows[0].dtype, shape.with(-1, result.x.width)});
  }
  return types;
}

void Program::check(const Inputs& in, std::span<const Tensor> out, const Context& context) const {
  const Graph& graph = compiled_->graph;
  const std::vector<TensorType> types = infer(in.rows);
  if (in.operands.size() < graph.operands) {
    kProgram.bad_value("there must be ", graph.operands, " operands, got ", in.operands.size());
  }
  for (const int index : graph.caches) {
    if (std::cmp_less(index, in.caches.size())) continue;
    kProgram.bad_value("caches[", index, "] is required, got ", in.caches.size(), " caches");
  }
  for (KeyValueCache* const cache : in.caches) {
    if (cache != nullptr && std::ranges::count(in.caches, cache) == 1) continue;
    kProgram.bad_value("the caches must be different, and none may be null");
  }
  if (in.padded_length < 0 || in.padded_length > kMostRows) {
    kProgram.bad_value("the padded length must be from 0 to 2^28, got ", in.padded_length);
  }
  if (out.size() != types.size()) {
    kProgram.bad_value("there must be ", types.size(), " outputs, got ", out.size());
  }
  const Shape& shape = in.rows[0].shape;
  if (shape.rank() == 3 && (in.lengths || in.positions)) {
    kProgram.bad_value("lengths and positions need packed rows, got ", shape);
  }
  kProgram.integers({"lengths", in.lengths});
  kProgram.matches({"lengths", in.lengths}, {kUnknown});
  kProgram.integers({"positions", in.positions});
  kProgram.matches({"positions", in.positions}, {shape[0]});

  for (std::size_t index = 0; index < out.size(); ++index) {
    kProgram.memory({}, {{Name("results", index), out[index], types[index]}}, context);
  }
  const auto check_apart = [&](Argument other, std::size_t first) {
    for (std::size_t index = first; context.plan_only == nullptr && index < out.size(); ++index) {
      if (!other.tensor || !overlap(out[index], other.tensor)) continue;
      kProgram.bad_value("results[", index, "] overlaps ", other.name,
                         "; it must be apart from it");
    }
  };
  const auto check_input = [&](Argument input) {
    kProgram.memory({input}, {}, context);
    check_apart(input, 0);
  };
  for (std::size_t index = 0; index < out.size(); ++index) {
    check_apart({Name("results", index), out[index]}, index + 1);
  }
  for (std::size_t index = 0; index < in.rows.size(); ++index) {
    check_input({Name("rows", index), in.rows[index]});
  }
  for (std::size_t index = 0; index < in.operands.size(); ++index) {
    check_input({Name("operands", index), in.operands[index]});
  }
  check_input({"lengths", in.lengths});
  check_input({"positions", in.positions});
  for (const Vector& vector : graph.vectors) {
    if (!vector.operand) continue;
    const Argument given{vector.name, in.operands[static_cast<std::size_t>(*vector.operand)]};
    kProgram.required(given);
    kProgram.broadcasts(given, {1, 1, vector.extent.rows, vector.extent.columns});
  }
}

void Program::run(const Inputs& in, std::span<const Tensor> out, const Context& context,
                  const Share* rehearsal) const {
  const auto& [graph, layout] = *compiled_;
  check(in, out, context);
  const Batch batch(in, out);
  for (const auto& op : graph.ops) op->check(batch);

  const FloatMode mode;
  const Schedule schedule(layout, batch, context);
  Execution execution(graph, layout, batch, schedule);
  const Teams& teams = schedule.teams();
  const std::span<const Range> runs = schedule.runs();
  const auto work = [&](int team, std::int64_t chain, Share share) {
    const auto own = teams.count == 1 ? runs : runs.subspan(static_cast<std::size_t>(chain), 1);
    for (const Range& sequences : own) execution.run(team, sequences, share);
  };
  const Plan plan{teams.count > 1 ? Strategy::kSequences : Strategy::kNormal, teams.tasks(),
                  scratch_size(execution.scratch_bytes())};
  launch(kProgram, in.rows[0], plan, context, [&](std::byte* scratch) {
    prepare(compiled_->graph, batch);
    if (runs.empty()) return;
    execution.start(scratch);
    if (rehearsal == nullptr) {
      run_teams(context, teams, execution.teams_scratch(),
                [&](int team, std::int64_t chain, Member& member) {
                  work(team, chain, [&](std::int64_t pieces, FunctionRef<int, std::int64_t> body) {
                    member.share(pieces, body);
                  });
                });
    } else if (teams.count == 1) {
      work(0, 0, *rehearsal);
    } else {
      (*rehearsal)(teams.chains, [&](int team, std::int64_t chain) { work(team, chain, kInTurn); });
    }
  });
}

void Program::operator()(const Inputs& in, std::span<const Tensor> out,
                         const Context& context) const {
  run(in, out, context, nullptr);
}

void Program::rehearse(const Inputs& in, std::span<const Tensor> out, const Context& context,
                       Share share) const {
  run(in, out, context, &share);
}

}  // namespace onepass::program
