#pragma once

// One computation, as onepass does it and in each form that oneDNN offers.

#include <cstdint>
#include <functional>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "onepass/onepass.h"

namespace onepass::bench {

using Call = std::function<void()>;
using Sizes = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;
using Arguments = std::unordered_map<int, dnnl::memory>;

struct Form {
  std::string name;
  Call call;
};

/// Every buffer exists beforehand, and weights are packed, on both sides.
struct Contest {
  dnnl::memory output;  ///< every contender writes it
  Call ours;
  std::vector<Form> forms{};
  double tolerance = 0.02;  ///< of the largest output

  /// Adds a form, unless oneDNN has no kernel for it on this processor.
  void offer(const std::string& name, const std::function<Call()>& make);
};

Contest row_norm_contest(const Sizes& shape, DType dtype, bool centered);
Contest group_norm_contest(const Sizes& shape, DType dtype, bool channels_last, bool silu);
/// The shape is T, B, I, H, D.
Contest lstm_contest(const Sizes& shape, DType dtype);

const dnnl::engine& engine();
dnnl::memory empty(const Sizes& sizes, DType dtype, Tag tag);
/// Seeded values, uniform within `spread` of `middle`.
dnnl::memory random(const Sizes& sizes, DType dtype, Tag tag, float middle, float spread);
/// The same elements, for onepass.
Tensor view(const dnnl::memory& memory);
/// The elements in memory order.
std::vector<float> floats(const dnnl::memory& memory);

Call bound(const dnnl::primitive& primitive, const Arguments& arguments);
Call copying(const dnnl::memory& from, const dnnl::memory& to,
             const dnnl::primitive_attr& attributes = {});
Call in_turn(const std::vector<Call>& calls);

}  // namespace onepass::bench
