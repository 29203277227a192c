#include "contest.h"

#include <cstddef>
#include <random>
#include <stdexcept>

#include "base/scalar.h"

namespace onepass::bench {
namespace {

constexpr std::array<std::pair<DType, Type>, 4> kTypes{{{DType::kFloat32, Type::f32},
                                                        {DType::kFloat16, Type::f16},
                                                        {DType::kBFloat16, Type::bf16},
                                                        {DType::kUInt8, Type::u8}}};

dnnl::stream& stream() {
  static dnnl::stream instance(engine());
  return instance;
}

}  // namespace

void Contest::offer(const std::string& name, const std::function<Call()>& make) {
  try {
    forms.push_back({name, make()});
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
  }
}

const dnnl::engine& engine() {
  static const dnnl::engine instance(dnnl::engine::kind::cpu, 0);
  return instance;
}

dnnl::memory empty(const Sizes& sizes, DType dtype, Tag tag) {
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == dtype) return {{sizes, theirs, tag}, engine()};
  }
  throw std::invalid_argument("this operator does not run in " + std::string(name_of(dtype)));
}

dnnl::memory random(const Sizes& sizes, DType dtype, Tag tag, float middle, float spread) {
  static std::minstd_rand generator(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<float> uniform(middle - spread, middle + spread);
  const dnnl::memory wide = empty(sizes, DType::kFloat32, tag);
  std::generate_n(static_cast<float*>(wide.get_data_handle()), view(wide).shape.elements(),
                  [&] { return uniform(generator); });
  dnnl::memory result = empty(sizes, dtype, tag);
  copying(wide, result)();
  return result;
}

Tensor view(const dnnl::memory& memory) {
  const dnnl::memory::desc layout = memory.get_desc();
  const auto* type =
      std::ranges::find(kTypes, layout.get_data_type(), &std::pair<DType, Type>::second);
  Strides strides{};
  std::ranges::copy(layout.get_strides(), strides.begin());
  return {memory.get_data_handle(), type->first, Shape(layout.get_dims()), strides};
}

std::vector<float> floats(const dnnl::memory& memory) {
  const Tensor tensor = view(memory);
  std::vector<float> values(static_cast<std::size_t>(tensor.shape.elements()));
  const auto* from = static_cast<const std::byte*>(tensor.data);
  for (float& value : values) {
    value = load_float(from, tensor.dtype);
    from += size_of(tensor.dtype);
  }
  return values;
}

// The C interface spares oneDNN the copy of the arguments that its C++ wrapper makes at each call.
Call bound(const dnnl::primitive& primitive, const Arguments& arguments) {
  std::vector<dnnl_exec_arg_t> handles;
  handles.reserve(arguments.size());
  for (const auto& [role, memory] : arguments) handles.push_back({role, memory.get()});
  return [primitive, arguments, handles] {
    dnnl::error::wrap_c_api(
        dnnl_primitive_execute(primitive.get(), stream().get(), static_cast<int>(handles.size()),
                               handles.data()),
        "oneDNN failed");
  };
}

Call copying(const dnnl::memory& from, const dnnl::memory& to,
             const dnnl::primitive_attr& attributes) {
  return bound(dnnl::reorder(from, to, attributes), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
}

Call in_turn(const std::vector<Call>& calls) {
  return [calls] {
    for (const Call& call : calls) call();
  };
}

}  // namespace onepass::bench
