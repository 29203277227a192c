// to_layout and from_layout: their checks, and their table entries.

#include "schema/layout.h"

#include "base/arithmetic.h"
#include "schema/table.h"

namespace onepass {
namespace {

/// `name` is the argument that gave the plain shape.
Shape blocked_shape(const Checker& check, std::string_view name, const TensorType& plain,
                    BlockedLayout layout) {
  const int size = size_of(plain.dtype);
  if (!plain) check.bad_type("x is required");
  if (size > 4) check.bad_type("x must have elements of 1, 2 or 4 bytes, got ", plain.dtype);
  const Shape& shape = plain.shape;
  check.fits(name, shape);
  const std::int64_t width = kBlockBytes / size;
  const auto blocks = [](std::int64_t length, std::int64_t block) {
    return length == kUnknown ? kUnknown : ceil_div(length, block);
  };
  if (layout == BlockedLayout::kNC1HWC0) {
    if (shape.has_rank() && shape.rank() != 4)
      check.bad_value(name, " must be [N, C, H, W] for NC1HWC0, got ", shape);
    return {shape[0], blocks(shape[1], width), shape[2], shape[3], width};
  }
  if (layout != BlockedLayout::kFractalNZ)
    check.bad_value("layout must be a BlockedLayout, got ", static_cast<int>(layout));
  if (shape.has_rank() && (shape.rank() < 2 || shape.rank() > kMaxRank - 2)) {
    check.bad_value(name, " must be [..., M, N] with 2 to 6 axes for FRACTAL_NZ, got ", shape);
  }
  Shape blocked = shape.slice(0, shape.rank() - 2);
  for (const std::int64_t length :
       {blocks(shape[-1], width), blocks(shape[-2], kFractalRows), kFractalRows, width})
    blocked.push_back(length);
  return blocked;
}

// The public functions take their few arguments one by one, and the table takes structures.

struct LayoutInputs {
  ConstTensor x{};
};

struct LayoutOptions {
  BlockedLayout layout{};
  Shape shape{};  ///< from_layout's alone
};

TensorType infer_blocked(const LayoutInputs& in, const LayoutOptions& options) {
  return infer_to_layout(in.x, options.layout);
}

void run_blocked(const LayoutInputs& in, const Tensor& y, const LayoutOptions& options,
                 const Context& context) {
  to_layout(in.x, y, options.layout, context);
}

TensorType infer_plain(const LayoutInputs& in, const LayoutOptions& options) {
  return infer_from_layout(in.x, options.layout, options.shape);
}

void run_plain(const LayoutInputs& in, const Tensor& y, const LayoutOptions& options,
               const Context& context) {
  from_layout(in.x, y, options.layout, context);
}

}  // namespace

TensorType infer_to_layout(const TensorType& x, BlockedLayout layout) {
  return {x.dtype, blocked_shape(kToLayout, "x", x, layout)};
}

TensorType infer_from_layout(const TensorType& x, BlockedLayout layout, const Shape& shape) {
  kFromLayout.matches({"x", x}, blocked_shape(kFromLayout, "shape", {x.dtype, shape}, layout));
  return {x.dtype, shape};
}

namespace table {
namespace {

Operator to_layout_entry() {
  using Input = LayoutInputs;
  using Option = LayoutOptions;
  return {.name = "to_layout",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"layout", &Option::layout, Need::kRequired}},
          .outputs = {{"y"}},
          .functions = functions_of<infer_blocked, run_blocked>(),
          .independent = Independent::kNothing,
          .resized_axes = kMaxRank,
          .takes_out = false};
}

Operator from_layout_entry() {
  using Input = LayoutInputs;
  using Option = LayoutOptions;
  return {.name = "from_layout",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"layout", &Option::layout, Need::kRequired},
                         {"shape", &Option::shape, Need::kRequired}},
          .outputs = {{"y"}},
          .functions = functions_of<infer_plain, run_plain>(),
          .independent = Independent::kNothing,
          .resized_axes = kMaxRank,
          .takes_out = false};
}

}  // namespace

std::vector<Operator> layout_operators() { return {to_layout_entry(), from_layout_entry()}; }

}  // namespace table
}  // namespace onepass
