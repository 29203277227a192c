// DLPack's structures, to and from ours.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>

#include "base/arithmetic.h"
#include "base/message.h"
#include "bindings/python/frameworks.h"
#include "bindings/python/result_memory.h"

namespace onepass::python {

void check_rank(int rank) {
  if (rank > kMaxRank)
    fail(Error::Kind::kValue, "must have at most ", kMaxRank, " axes, got ", rank);
}

namespace dlpack {
namespace {

struct TypeCode {
  DType dtype;
  DLDataTypeCode code;
};

constexpr auto kTypeCodes = std::to_array<TypeCode>({
    {DType::kFloat32, kDLFloat},
    {DType::kFloat16, kDLFloat},
    {DType::kBFloat16, kDLBfloat},
    {DType::kInt8, kDLInt},
    {DType::kUInt8, kDLUInt},
    {DType::kFloat8E4M3FN, kDLFloat8_e4m3fn},
    {DType::kFloat8E5M2, kDLFloat8_e5m2},
    {DType::kInt16, kDLInt},
    {DType::kUInt16, kDLUInt},
    {DType::kInt32, kDLInt},
    {DType::kUInt32, kDLUInt},
    {DType::kInt64, kDLInt},
    {DType::kBool, kDLBool},
});

DType dtype_of(DLDataType type) {
  for (const auto [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex"};
  fail(Error::Kind::kType, "must have a supported element type, such as float32, got ",
       type.code < kKinds.size() ? kKinds[type.code] : "a float", static_cast<int>(type.bits));
}

/// One allocation holds the description and then the elements.
struct Block {
  DLManagedTensorVersioned managed;
  Strides sizes;
  Strides strides;
};

}  // namespace

Tensor view(const DLTensor& tensor) {
  if (tensor.device.device_type != kDLCPU && tensor.device.device_type != kDLCUDAHost) {
    fail(Error::Kind::kValue, "must be on the CPU, got DLPack device type ",
         static_cast<int>(tensor.device.device_type));
  }
  check_rank(tensor.ndim);
  Tensor view;
  view.dtype = dtype_of(tensor.dtype);
  view.shape = Shape(std::span(tensor.shape, static_cast<std::size_t>(tensor.ndim)));
  if (tensor.data != nullptr) view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (tensor.strides == nullptr) {
    view.strides = dense_strides(view.shape);
  } else {
    std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  }
  return view;
}

Array view(nb::handle producer, Access access) {
  const nb::object method = producer.attr("__dlpack__");
  nb::object capsule;
  try {
    capsule =
        method(nb::arg("max_version") = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    capsule = method();  // a producer from before DLPack 1.0
  }
  // The capsule is kept, not consumed: it releases the memory when the call drops it.
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* managed = static_cast<DLManagedTensorVersioned*>(
        PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      fail(Error::Kind::kType, "must speak DLPack 1, got version ", managed->version.major);
    }
    if (access == Access::kWrite &&
        (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0) {
      fail(Error::Kind::kValue, "must be writable, got a read-only array");
    }
    return {capsule, view(managed->dl_tensor)};
  }
  const auto* managed =
      static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw nb::python_error();
  return {capsule, view(managed->dl_tensor)};
}

DLManagedTensorVersioned* allocate(const TensorType& type, const Strides& strides) {
  const std::int64_t bytes = type.shape.elements() * size_of(type.dtype);
  auto room = static_cast<std::size_t>(bytes + kCacheLine);
  void* memory = allocate_result(static_cast<std::int64_t>(sizeof(Block) + room));
  if (memory == nullptr) fail(Error::Kind::kMemory, "cannot be allocated: ", type);
  auto* block = new (memory) Block{.managed = {}, .sizes = {}, .strides = strides};
  std::ranges::copy(type.shape, block->sizes.begin());
  void* data = block + 1;
  std::align(kCacheLine, static_cast<std::size_t>(bytes), data, room);
  const auto code = std::ranges::find(kTypeCodes, type.dtype, &TypeCode::dtype)->code;
  block->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  block->managed.deleter = [](DLManagedTensorVersioned* self) { free_result(self); };
  block->managed.dl_tensor = {.data = data,
                              .device = {kDLCPU, 0},
                              .ndim = type.shape.rank(),
                              .dtype = {static_cast<std::uint8_t>(code),
                                        static_cast<std::uint8_t>(8 * size_of(type.dtype)), 1},
                              .shape = block->sizes.data(),
                              .strides = block->strides.data(),
                              .byte_offset = 0};
  return &block->managed;
}

}  // namespace dlpack
}  // namespace onepass::python
