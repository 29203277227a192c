#pragma once

// The one tester that every operator goes through.

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "support/array.h"
#include "support/guarded.h"

namespace onepass::testing {

using Arrays = std::vector<Array>;
using Inputs = std::vector<ConstTensor>;
using Outputs = std::vector<Tensor>;

/// One call of one operator.
struct Scenario {
  Arrays inputs;
  std::vector<TensorType> outputs;
  std::function<void(const Inputs&, const Outputs&, const Context&)> run;
  /// Holds the outputs to the float64 reference.
  std::function<void(const Arrays&)> check;
  /// The layouts that have kernels, and so bits, of their own. Every other layout must give the
  /// bits of one of them.
  std::vector<Layout> bases{Layout::kAtEnd};
  /// The first few outputs may be inputs.
  std::size_t in_place = 0;
};

/// Runs densely, on this thread and the active target, and returns the outputs.
Arrays run_plainly(const Scenario& scenario);

/// Runs and checks on every instruction set, with each tensor ending at a guard page.
void test_instruction_sets(const Scenario& scenario);

/// test_instruction_sets, and on each instruction set the same bits in every layout, in place, and
/// at several thread counts and cache sizes, with inputs and the bytes around outputs untouched.
void test_everywhere(const Scenario& scenario);

/// On every instruction set, each row of the matrices must give the same bits when it is the only
/// one.
void expect_rows_as_if_alone(const Scenario& scenario);

/// Calls `body` with each of this machine's targets active.
void for_each_instruction_set(const std::function<void()>& body);

/// Every length up to two steps of the widest vectors and a little more, so every tail.
std::vector<std::int64_t> tail_lengths();

/// Rows of this width, one after another, each made to defeat a careless mean or variance.
Values awkward_rows(std::int64_t width);

/// So many ordinary rows, with an awkward one now and then: they fill several tiles.
Values mixed_rows(Random& random, std::int64_t rows, std::int64_t width);

/// Fails at the first element that is further from `exact` than one unit in the last place plus
/// its slack. Infinities and NaNs must match.
void expect_within(const Array& actual, const Values& exact, const Values& slack,
                   const std::string& what);

/// Expects `call` to throw an Error of this kind whose message holds `text`.
void expect_error(const std::function<void()>& call, Error::Kind kind, const std::string& text);

/// Claims some concurrency, but runs its tasks one after another, last first.
class SerialExecutor final : public Executor {
 public:
  explicit SerialExecutor(int concurrency) : concurrency_(concurrency) {}
  int concurrency() const override { return concurrency_; }
  void run(int count, Task task, void* state) const override {
    while (count > 0) task(state, --count);
  }

 private:
  int concurrency_;
};

}  // namespace onepass::testing
