// Packed int8 matrices in arrays that onepass.torch holds, and the layers that read them there.

#include <nanobind/ndarray.h>

#include "bindings/python/layers.h"
#include "cpu/linear/packed_linear.h"
#include "schema/restore.h"

namespace onepass::python {
namespace {

using nb::handle;

constexpr Checker kMatrix("int8 matrix");

nb::object new_matrix(handle shape, handle weights) {
  Call call(kMatrix.op());
  const std::int64_t bytes = PackedLinear::bytes_for(
      kMatrix, call.shape("shape", shape), call.choice("weights", weights, weight_format_named));
  auto memory = std::make_unique<Buffer>(allocate_lasting(kMatrix.op(), bytes));
  // Mapped pages are zeros already, and take no memory until they are written.
  if (memory->get_deleter().mapped == 0) std::fill_n(memory->get(), bytes, std::byte{0});
  std::byte* const data = memory->get();
  const nb::capsule owner(memory.release(),
                          [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return nb::ndarray<nb::numpy, std::uint8_t>(data, {static_cast<std::size_t>(bytes)}, owner)
      .cast();
}

nb::object write_matrix(handle memory, handle shape, handle first, handle weight,
                        handle weight_scale, handle smooth_scale) {
  Call call(kMatrix.op());
  const MatrixPart part{call.input("memory", memory), call.shape("shape", shape),
                        call.size("first", first)};
  const QuantizedLinearWeights rows{call.input("weight", weight),
                                    {},
                                    call.input("weight_scale", weight_scale),
                                    call.input("smooth_scale", smooth_scale),
                                    true,
                                    PackedLinear::format_of(kMatrix, part)};
  return call.run([&](const Context& /*context*/) { PackedLinear::write(kMatrix, rows, part); });
}

nb::object view_matrix(handle memory, handle shape, handle first, handle count, handle smooth_scale,
                       handle bias) {
  Call call("QuantizedLinear");
  const MatrixPart part{call.input("memory", memory), call.shape("shape", shape),
                        call.size("first", first)};
  // Python's objects hold the layer, so the last of them has the GIL.
  const auto owner = std::make_shared<const nb::object>(nb::borrow(memory));
  return nb::cast(PackedLinear::layer_of(std::make_shared<const PackedLinear>(
      call.check(), part, call.size("count", count), call.input("smooth_scale", smooth_scale),
      call.input("bias", bias), owner)));
}

nb::object call_look_up(handle self, handle indices, handle dtype) {
  const PackedLinear& layer = *PackedLinear::of(nb::cast<const QuantizedLinear&>(self));
  Call call(kLookUp.op());
  const ConstTensor rows = call.input("indices", indices);
  kLookUp.required({"indices", rows});
  const Shape count = kLookUp.matches({"indices", rows}, {kUnknown});
  const Tensor out = call.output("out", {call.dtype("dtype", dtype), {count[0], layer.shape()[1]}});
  return call.run([&](const Context& context) { look_up(layer, rows, out, context); });
}

}  // namespace

void bind_matrix(nb::module_& module) {
  define(module, "new_matrix", new_matrix);
  define(module, "write_matrix", write_matrix);
  define(module, "view_matrix", view_matrix);
  define(module, "look_up", call_look_up);
}

}  // namespace onepass::python
