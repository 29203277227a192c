#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "base/checker.h"
#include "base/overlap.h"
#include "host/operators.h"
#include "host/planner.h"
#include "kernels/launch.h"

namespace onepass::ascend {

/// A call whose tensors have passed the core's checks and the kernels' own.
class Call {
 public:
  /// The first `streams` inputs are read before the same elements of an output are written, so
  /// only they may be outputs too.
  Call(const Checker& check, const Device& device, std::size_t streams,
       std::initializer_list<Argument> inputs, std::initializer_list<Result> outputs)
      : check_(check), device_(device) {
    if (device.cores < 1 || device.cores > 65535) {
      check.bad_value("cores must be from 1 to 65535, got ", device.cores);
    }
    if (device.ub_bytes > device.chip->ub_bytes) {
      check.bad_value("ub_bytes must be at most ", device.chip->ub_bytes, ", got ",
                      device.ub_bytes);
    }
    check.memory(inputs, outputs, {.plan_only = device.plan_only});
    for (const Argument& input : inputs) {
      if (input.tensor && !device.chip->reads(input.tensor.dtype)) {
        check.bad_type(input.name, " must be float16 on the ", device.chip->name, ", got ",
                       input.tensor.dtype);
      }
      add(input);
    }
    for (const Result& output : outputs) {
      add({output.name, output.tensor});
      if (!output.tensor || output.tensor.data == nullptr) continue;
      for (const Argument& input : std::span(inputs).subspan(streams)) {
        if (input.tensor && input.tensor.data == output.tensor.data) {
          check.bad_value("output ", output.name, " must be apart from ", input.name);
        }
      }
    }
  }

  Planner planner(const Footprint& footprint) const { return {check_, device_, footprint}; }

  /// For a kernel over a Grid.
  template <class Tiling>
  void launch(const Tiling& tiling, int cores, std::size_t workspace_bytes = 0) {
    const std::int32_t key = tiling.grid.key;
    const Strategy whole = key == kernel::kSingleRow ? Strategy::kSingleRow : Strategy::kNormal;
    launch(tiling, key == kernel::kSliceD ? Strategy::kSliceD : whole, cores, workspace_bytes);
  }

  template <class Tiling>
  void launch(const Tiling& tiling, Strategy strategy, int cores, std::size_t workspace_bytes) {
    if (device_.plan_only != nullptr) {
      *device_.plan_only = {strategy, cores, workspace_bytes, device_.chip->name};
      const auto bytes = std::as_bytes(std::span(&tiling, 1));
      if (device_.tiling != nullptr) device_.tiling->assign(bytes.begin(), bytes.end());
      return;
    }
    if (device_.workspace.size() < workspace_bytes) {
      check_.bad_value("the workspace must have at least ", workspace_bytes, " bytes, got ",
                       device_.workspace.size());
    }
    if (cores == 0) return;
    addresses_.at(count_) = reinterpret_cast<std::uint8_t*>(device_.workspace.data());
#ifndef ONEPASS_ONLY_PLANS  // In a graph, GE starts the kernels.
    kernel::launch(tiling, addresses_, static_cast<std::uint32_t>(cores), device_.stream);
#endif
  }

 private:
  void add(const Argument& argument) {
    const auto& [name, tensor] = argument;
    addresses_.at(count_++) = static_cast<std::uint8_t*>(const_cast<void*>(tensor.data));
    if (!tensor || tensor.shape.elements() == 0) return;
    const ConstTensor workspace(device_.workspace.data(), DType::kUInt8,
                                {std::ssize(device_.workspace)});
    if (device_.plan_only == nullptr && overlap(tensor, workspace)) {
      check_.bad_value("the workspace must be apart from ", name);
    }
    const Strides dense = dense_strides(tensor.shape);
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      if (tensor.shape[axis] > 1 && tensor.stride(axis) != dense[static_cast<std::size_t>(axis)]) {
        check_.bad_value(name, " must be dense and row-major, got stride ", tensor.stride(axis),
                         " along axis ", axis, " of shape ", tensor.shape);
      }
    }
  }

  const Checker& check_;
  const Device& device_;
  kernel::Addresses addresses_{};
  std::size_t count_ = 0;
};

}  // namespace onepass::ascend
