#include "graph_launch.h"

#include <map>
#include <memory>
#include <numeric>
#include <stdexcept>

#include "calls.h"
#include "kernel_operator.h"

using Address = std::uint8_t*;
extern "C" {
void onepass_add_rms_norm_dynamic_quant(Address, Address, Address, Address, Address, Address,
                                        Address, Address, Address, Address, Address, Address,
                                        Address, Address, Address);
void onepass_layer_norm(Address, Address, Address, Address, Address, Address, Address, Address);
void onepass_group_norm(Address, Address, Address, Address, Address, Address, Address, Address,
                        Address);
void onepass_bias_gate_gelu(Address, Address, Address, Address, Address);
void onepass_dynamic_rnn(Address, Address, Address, Address, Address, Address, Address, Address,
                         Address, Address, Address, Address, Address, Address, Address, Address,
                         Address);
}

namespace onepass::testing {
namespace {

namespace graph = ascend::graph;
using Entry = std::function<void(const std::vector<Address>&)>;

template <class... Addresses>
Entry entry_of(void (*kernel)(Addresses...)) {
  return [kernel](const std::vector<Address>& at) {
    if (at.size() != sizeof...(Addresses)) throw std::logic_error("the kernel has other ports");
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      kernel(at[kIndex]...);
    }(std::index_sequence_for<Addresses...>());
  };
}

std::size_t bytes_in(const graph::Description& tensor) {
  const auto* const known =
      std::ranges::find(graph::kTypes, tensor.type, &std::pair<graph::Type, DType>::first);
  const int bits = known != graph::kTypes.end()                        ? 8 * size_of(known->second)
                   : tensor.type == static_cast<int>(QuantType::kInt4) ? 4
                                                                       : 8;
  return static_cast<std::size_t>(Shape(tensor.sizes).elements() * bits + 7) / 8;
}

}  // namespace

graph::Node node_of(std::string_view type, const std::vector<Array>& inputs,
                    const std::vector<graph::Value>& attributes) {
  graph::Node node{graph::signature_of(type), {}, attributes};
  for (const Array& input : inputs) {
    node.inputs.emplace_back();
    if (!input) continue;
    const auto* const known =
        std::ranges::find(graph::kTypes, input.dtype(), &std::pair<graph::Type, DType>::second);
    node.inputs.back() = {known->first, {input.shape().begin(), input.shape().end()}};
  }
  return node;
}

std::vector<std::vector<std::byte>> launch_node(const graph::Signature& signature,
                                                const graph::Tiling& tiling,
                                                const ascend::Chip& chip,
                                                const std::vector<Array>& inputs,
                                                const std::vector<graph::Description>& outputs) {
  static const std::map<std::string_view, Entry> entries{
      {"OnepassAddRmsNormDynamicQuant", entry_of(onepass_add_rms_norm_dynamic_quant)},
      {"OnepassLayerNorm", entry_of(onepass_layer_norm)},
      {"OnepassGroupNorm", entry_of(onepass_group_norm)},
      {"OnepassBiasGateGelu", entry_of(onepass_bias_gate_gelu)},
      {"OnepassDynamicRnn", entry_of(onepass_dynamic_rnn)}};
  std::vector<std::shared_ptr<void>> memory;
  std::vector<Address> at;
  const auto add = [&](std::size_t bytes) {
    void* address = nullptr;
    if (bytes > 0)
      check_acl(aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
    if (bytes > 0) memory.emplace_back(address, aclrtFree);
    return at.emplace_back(static_cast<Address>(address));
  };
  for (const Array& input : inputs) {
    const std::size_t bytes = input.bytes().size();
    if (Address address = add(bytes)) {
      check_acl(aclrtMemcpy(address, bytes, input.bytes().data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE),
                "copying an input");
    }
  }
  at.resize(signature.inputs.size());
  for (const graph::Description& output : outputs) add(bytes_in(output));
  add(tiling.workspace_bytes - static_cast<std::size_t>(chip.reserved_bytes));
  std::vector<std::byte> data = tiling.data;
  at.push_back(reinterpret_cast<Address>(data.data()));

  model::Core::become(chip);
  model::tiling_key = tiling.key;
  (signature.needs_cube ? model::launch_mixed : model::launch)(
      tiling.cores, [&] { entries.at(signature.type)(at); });
  std::vector<std::vector<std::byte>> results;
  for (const graph::Description& output : outputs) {
    Address address = at[signature.inputs.size() + results.size()];
    std::vector<std::byte>& bytes = results.emplace_back();
    if (address == nullptr || model::traffic_of(address).written == 0) continue;
    bytes.resize(bytes_in(output));
    check_acl(
        aclrtMemcpy(bytes.data(), bytes.size(), address, bytes.size(), ACL_MEMCPY_DEVICE_TO_HOST),
        "copying an output");
  }
  return results;
}

std::vector<Array> as_arrays(const std::vector<std::vector<std::byte>>& outputs,
                             const std::vector<TensorType>& types) {
  std::vector<Array> arrays(types.begin(), types.end());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    if (arrays[index].bytes().size() != outputs.at(index).size()) {
      throw std::logic_error("output " + std::to_string(index) + " has another size");
    }
    arrays[index].bytes() = outputs[index];
  }
  return arrays;
}

}  // namespace onepass::testing
