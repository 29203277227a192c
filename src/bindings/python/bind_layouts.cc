#include "bindings/python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

nb::object call_to_layout(handle x, handle layout) {
  Call call("to_layout");
  const ConstTensor plain = call.input("x", x);
  const BlockedLayout chosen = call.choice("layout", layout, layout_named);
  const Tensor y = call.output("y", infer_to_layout(plain, chosen));
  return call.run([&](const Context& context) { to_layout(plain, y, chosen, context); });
}

nb::object call_from_layout(handle x, handle layout, handle shape) {
  Call call("from_layout");
  const ConstTensor blocked = call.input("x", x);
  const BlockedLayout chosen = call.choice("layout", layout, layout_named);
  const Tensor y = call.output("y", infer_from_layout(blocked, chosen, call.shape("shape", shape)));
  return call.run([&](const Context& context) { from_layout(blocked, y, chosen, context); });
}

}  // namespace

void bind_layouts(nb::module_& module) {
  define_operator<call_to_layout>(module, "to_layout");
  define_operator<call_from_layout>(module, "from_layout");
}

}  // namespace onepass::python
