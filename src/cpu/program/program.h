#pragma once

// A list of steps over rows, such as a transformer layer, as one call in one parallel region. It
// serves onepass.torch, and is not public.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cpu/program/op.h"

namespace onepass::program {

/// It never changes, so threads can share it. Its inner values are float32.
class Program {
 public:
  /// `widths` are those of the row inputs.
  Program(std::span<const std::int64_t> widths, std::span<const Step> steps,
          std::span<const Result> results);

  /// Checks the row inputs. Each result has their leading axes.
  std::vector<TensorType> infer(std::span<const ConstTensor> rows) const;

  /// The outputs must be apart from every input. After an error the caches are as they were.
  void operator()(const Inputs& in, std::span<const Tensor> out, const Context& context = {}) const;

  /// Makes the same call with the same plan, but hands each of its phases to `share` on this
  /// thread. A phase needs all before it, and its pieces may run in any order.
  void rehearse(const Inputs& in, std::span<const Tensor> out, const Context& context,
                Share share) const;

  /// The memory of the weights that each row is multiplied by.
  std::int64_t packed_bytes() const;

 private:
  struct Compiled;

  void check(const Inputs& in, std::span<const Tensor> out, const Context& context) const;
  void run(const Inputs& in, std::span<const Tensor> out, const Context& context,
           const Share* rehearsal) const;

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace onepass::program
