// The least of a PyTorch device, over the model's global memory: tensors can be made, and copied in
// and out. It has no other operator.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstdio>

#include "calls.h"

namespace onepass::model {
namespace {

using testing::check_acl;

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* address = nullptr;
    if (bytes > 0)
      check_acl(aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
    return {address, address, [](void* freed) { aclrtFree(freed); }, {kType, 0}};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    check_acl(aclrtMemcpy(to, bytes, from, bytes, ACL_MEMCPY_HOST_TO_DEVICE), "aclrtMemcpy");
  }
};

Allocator allocator;

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

/// A host tensor with the layout of one on the device, which has no views and so no gaps.
at::Tensor twin_of(const at::Tensor& tensor) {
  return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

void transfer(const at::Tensor& to, const at::Tensor& from, aclrtMemcpyKind kind) {
  if (to.numel() == 0) return;
  check_acl(aclrtMemcpy(to.data_ptr(), to.nbytes(), from.data_ptr(), from.nbytes(), kind),
            "aclrtMemcpy");
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  const at::Tensor source = from.is_cpu() ? from : twin_of(from);
  if (!from.is_cpu()) transfer(source, from, ACL_MEMCPY_DEVICE_TO_HOST);
  if (to.is_cpu()) return to.copy_(source);
  transfer(to, twin_of(to).copy_(source), ACL_MEMCPY_HOST_TO_DEVICE);
  return to;
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::NoOpDeviceGuardImpl<kType>);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  std::fputs(
      "onepass: this \"npu\" is a model of an Atlas A2 that runs on the CPU. It is no device, "
      "and tells nothing of one's speed.\n",
      stderr);
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_copy_from", &copy_from);
}

}  // namespace
}  // namespace onepass::model
