#pragma once

// A program's ops, in an order in which they can run. Each value is written once.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/program/op.h"

namespace onepass::program {

/// An operand with a number for each column, such as a gamma, times a factor.
struct Vector {
  std::string name;
  std::optional<int> operand;  ///< Without one, all numbers are 1.
  cpu::Extent extent;          ///< what it broadcasts to: runs of columns, and their size
  float factor = 1;
};

struct Graph {
  std::vector<std::int64_t> widths;  ///< of each value, in floats. The row inputs come first.
  std::vector<std::unique_ptr<const Op>> ops;
  std::vector<Vector> vectors;
  std::vector<Result> results;
  std::size_t inputs = 0;
  std::size_t operands = 0;
  std::vector<int> caches;  ///< those that it uses
};

/// Checks the steps, and lowers them.
Graph lower(std::span<const std::int64_t> widths, std::span<const Step> steps,
            std::span<const Result> results);

/// What a step is lowered with. Ops have values of their own, so theirs are numbered differently.
class Builder {
 public:
  /// Its messages name the step.
  const Checker& check() const { return check_; }
  /// For the messages of later calls.
  const std::string& step() const { return step_; }

  /// Checks a step's columns, and returns them as the ops number them.
  Columns read(std::string_view name, const Columns& columns) const;
  /// Also checks that there are so many.
  Columns read(std::string_view name, const Columns& columns, std::int64_t width) const;
  int operand(std::string_view name, int index);
  /// Returns whether this is its first use.
  bool cache(int index);
  std::size_t vector(std::string_view name, std::optional<int> index, cpu::Extent extent,
                     float factor = 1);

  /// A new value, which the next op must write.
  Columns value(std::int64_t width);
  /// Makes a value the step's next result.
  void yield(const Columns& columns) { named_.push_back(columns.value); }

  template <class Derived, class... Args>
  void emit(const Args&... args) {
    graph_.ops.push_back(std::make_unique<const Derived>(args...));
  }
  /// The ops so far. A step may reuse one, or replace one by an op that does more.
  std::vector<std::unique_ptr<const Op>>& ops() { return graph_.ops; }

 private:
  friend Graph lower(std::span<const std::int64_t> widths, std::span<const Step> steps,
                     std::span<const Result> results);

  void enter(std::string_view kind, std::size_t index);

  Graph graph_;
  std::vector<int> named_;  ///< the value for each number that steps use
  std::string step_;
  Checker check_ = kProgram;
};

// Each step has one of these, beside its ops.
void lower(Builder& builder, const Norm& step);
void lower(Builder& builder, const Linear& step);
void lower(Builder& builder, const Mlp& step);
void lower(Builder& builder, const Activate& step);
void lower(Builder& builder, const Add& step);
void lower(Builder& builder, const Scale& step);
void lower(Builder& builder, const Gather& step);
void lower(Builder& builder, const Rotary& step);
void lower(Builder& builder, const Attention& step);
void lower(Builder& builder, const CacheWrite& step);
void lower(Builder& builder, const CacheRead& step);

/// Emits the ops that fill a value from a row input, and a result from a value. They do nothing
/// where the value lies in the tensor itself.
void emit_load(Builder& builder, const Columns& value, std::size_t input);
void emit_store(Builder& builder, const Columns& value, std::size_t result);

}  // namespace onepass::program
