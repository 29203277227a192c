#include "cpu/program/graph.h"

#include <algorithm>
#include <utility>

namespace onepass::program {
namespace {

/// It keeps the arithmetic on the scratch's size within 64 bits.
constexpr std::int64_t kWidestValue = std::int64_t{1} << 24;

}  // namespace

void Builder::enter(std::string_view kind, std::size_t index) {
  step_ = join(kProgram.op(), ": ", kind, "[", index, "]");
  check_ = Checker(step_);
}

Columns Builder::read(std::string_view name, const Columns& columns) const {
  const auto [number, start, width] = columns;
  if (number < 0 || std::cmp_greater_equal(number, named_.size())) {
    check_.bad_value(name, " must be one of the ", named_.size(), " values so far, got value ",
                     number);
  }
  const int own = named_[static_cast<std::size_t>(number)];
  const std::int64_t whole = graph_.widths[static_cast<std::size_t>(own)];
  if (start < 0 || width < 1 || width > whole - start) {
    check_.bad_value(name, " must be some of the ", whole, " columns of value ", number, ", got ",
                     width, " from ", start, " on");
  }
  return {own, start, width};
}

Columns Builder::read(std::string_view name, const Columns& columns, std::int64_t width) const {
  if (columns.width != width) {
    check_.bad_value(name, " must have ", width, " columns, got ", columns.width);
  }
  return read(name, columns);
}

int Builder::operand(std::string_view name, int index) {
  if (index < 0) check_.bad_value(name, " must be the place of an operand, got ", index);
  graph_.operands = std::max(graph_.operands, static_cast<std::size_t>(index) + 1);
  return index;
}

bool Builder::cache(int index) {
  if (index < 0) check_.bad_value("cache must be the place of a cache, got ", index);
  const bool is_new = std::ranges::find(graph_.caches, index) == graph_.caches.end();
  if (is_new) graph_.caches.push_back(index);
  return is_new;
}

std::size_t Builder::vector(std::string_view name, std::optional<int> index, cpu::Extent extent,
                            float factor) {
  if (index) operand(name, *index);
  graph_.vectors.push_back(
      {join(name, " (operands[", index.value_or(0), "])"), index, extent, factor});
  return graph_.vectors.size() - 1;
}

Columns Builder::value(std::int64_t width) {
  if (width < 1 || width > kWidestValue) {
    check_.bad_value("a value must have from 1 to 2^24 columns, got ", width);
  }
  graph_.widths.push_back(width);
  return {static_cast<int>(graph_.widths.size() - 1), 0, width};
}

Graph lower(std::span<const std::int64_t> widths, std::span<const Step> steps,
            std::span<const Result> results) {
  const bool writes = std::ranges::any_of(
      steps, [](const Step& step) { return std::holds_alternative<CacheWrite>(step); });
  if (widths.empty() || (results.empty() && !writes)) {
    kProgram.bad_value("there must be a row input and a result, got ", widths.size(), " and ",
                       results.size());
  }
  Builder builder;
  builder.graph_.inputs = widths.size();
  for (std::size_t index = 0; index < widths.size(); ++index) {
    builder.enter("widths", index);
    const Columns value = builder.value(widths[index]);
    emit_load(builder, value, index);
    builder.yield(value);
  }
  for (std::size_t index = 0; index < steps.size(); ++index) {
    builder.enter("steps", index);
    std::visit([&](const auto& step) { lower(builder, step); }, steps[index]);
  }
  for (std::size_t index = 0; index < results.size(); ++index) {
    builder.enter("results", index);
    const Columns value = builder.read("x", results[index].x);
    emit_store(builder, value, index);
    builder.graph_.results.push_back({value, results[index].in_float32});
  }
  return std::move(builder.graph_);
}

}  // namespace onepass::program
