#include "calls.h"

#include <stdexcept>
#include <string>
#include <utility>

namespace onepass::testing {
namespace {

using Inputs = std::vector<ConstTensor>;
using Outputs = std::vector<Tensor>;

Inputs views_of(const std::vector<Array>& arrays) {
  Inputs views;
  views.reserve(arrays.size());
  for (const Array& array : arrays) views.push_back(array.view());
  return views;
}

std::size_t bytes_in(const TensorType& type) {
  return static_cast<std::size_t>(type.shape.elements() * size_of(type.dtype));
}

}  // namespace

Call quant_call(std::vector<Array> inputs, const AddRmsNormDynamicQuantOptions& options) {
  const auto named = [](const Inputs& in) {
    return AddRmsNormDynamicQuantInputs{in[0], in[1], in[2], in[3], in[4], in[5]};
  };
  inputs.resize(6);
  const auto types = infer_add_rms_norm_dynamic_quant(named(views_of(inputs)), options);
  return {std::move(inputs),
          {types.y1, types.y2, types.y3, types.y4, types.x, types.scale1, types.scale2},
          [=](const Inputs& in, const Outputs& out, const ascend::Device* device) {
            const AddRmsNormDynamicQuantResults<Tensor> results{out[0], out[1], out[2], out[3],
                                                                out[4], out[5], out[6]};
            if (device == nullptr) return add_rms_norm_dynamic_quant(named(in), results, options);
            ascend::add_rms_norm_dynamic_quant(named(in), results, options, *device);
          }};
}

Call layer_norm_call(std::vector<Array> inputs, const LayerNormOptions& options) {
  inputs.resize(3);
  const auto [y, mean, variance] = infer_layer_norm({inputs[0].view()}, options);
  return {std::move(inputs),
          {y, mean, variance},
          [=](const Inputs& in, const Outputs& out, const ascend::Device* device) {
            const LayerNormInputs named{in[0], in[1], in[2]};
            if (device == nullptr) return layer_norm(named, {out[0], out[1], out[2]}, options);
            ascend::layer_norm(named, {out[0], out[1], out[2]}, options, *device);
          }};
}

Call group_norm_call(std::vector<Array> inputs, const GroupNormOptions& options) {
  inputs.resize(4);
  const auto [y, mean, variance] = infer_group_norm({inputs[0].view()}, options);
  return {std::move(inputs),
          {y, mean, variance},
          [=](const Inputs& in, const Outputs& out, const ascend::Device* device) {
            const GroupNormInputs named{in[0], in[1], in[2], in[3]};
            if (device == nullptr) return group_norm(named, {out[0], out[1], out[2]}, options);
            ascend::group_norm(named, {out[0], out[1], out[2]}, options, *device);
          }};
}

Call gate_call(std::vector<Array> inputs) {
  inputs.resize(2);
  const TensorType y = infer_bias_gate_gelu({inputs[0].view()});
  return {std::move(inputs),
          {y},
          [](const Inputs& in, const Outputs& out, const ascend::Device* device) {
            if (device == nullptr) return bias_gate_gelu({in[0], in[1]}, out[0]);
            ascend::bias_gate_gelu({in[0], in[1]}, out[0], *device);
          }};
}

Call rnn_call(std::vector<Array> inputs, const DynamicRnnV2Options& options) {
  const auto named = [](const Inputs& in) {
    return DynamicRnnV2Inputs{in[0], in[1], in[2], in[3], in[4], in[5], in[6]};
  };
  inputs.resize(7);
  const auto [y, h, c, i, j, f, o, tanhc] = infer_dynamic_rnn_v2(named(views_of(inputs)), options);
  return {std::move(inputs),
          {y, h, c, i, j, f, o, tanhc},
          [=](const Inputs& in, const Outputs& out, const ascend::Device* device) {
            const DynamicRnnV2Results<Tensor> results{out[0], out[1], out[2], out[3],
                                                      out[4], out[5], out[6], out[7]};
            if (device == nullptr) return dynamic_rnn_v2(named(in), results, options);
            ascend::dynamic_rnn_v2(named(in), results, options, *device);
          }};
}

std::vector<Array> run_on_cpu(const Call& call) {
  std::vector<Array> results(call.outputs.begin(), call.outputs.end());
  Outputs outputs;
  outputs.reserve(results.size());
  for (Array& result : results) outputs.push_back(result.view());
  call.run(views_of(call.inputs), outputs, nullptr);
  return results;
}

Plan plan_on(const Call& call, ascend::Device device) {
  Plan plan;
  device.plan_only = &plan;
  call.run(views_of(call.inputs), {call.outputs.begin(), call.outputs.end()}, &device);
  return plan;
}

void check_acl(aclError status, const char* what) {
  if (status == ACL_SUCCESS) return;
  const char* reason = aclGetRecentErrMsg();
  throw std::runtime_error(std::string(what) + " failed with ACL error " + std::to_string(status) +
                           (reason != nullptr ? std::string(": ") + reason : ""));
}

Staged::Staged(const Call& call, const ascend::Device& on) : device(on), call_(call) {
  for (const Array& input : call.inputs) {
    const std::size_t bytes = input.bytes().size();
    void* address = allocate(bytes);
    inputs.emplace_back(address, input.type());
    if (bytes == 0) continue;
    check_acl(aclrtMemcpy(address, bytes, input.bytes().data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE),
              "copying an input");
  }
  for (const TensorType& type : call.outputs) outputs.emplace_back(allocate(bytes_in(type)), type);
  const std::size_t bytes = plan_on(call, device).scratch_bytes;
  device.workspace = {static_cast<std::byte*>(allocate(bytes)), bytes};
}

std::vector<Array> Staged::run() {
  call_.run(inputs, outputs, &device);
  check_acl(aclrtSynchronizeStream(device.stream), "the kernel");
  std::vector<Array> results(call_.outputs.begin(), call_.outputs.end());
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::vector<std::byte>& bytes = results[i].bytes();
    if (bytes.empty()) continue;
    check_acl(aclrtMemcpy(bytes.data(), bytes.size(), outputs[i].data, bytes.size(),
                          ACL_MEMCPY_DEVICE_TO_HOST),
              "copying an output");
  }
  return results;
}

void* Staged::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  void* address = nullptr;
  check_acl(aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
  return memory_.emplace_back(address, aclrtFree).get();
}

}  // namespace onepass::testing
