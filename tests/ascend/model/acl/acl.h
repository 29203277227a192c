#pragma once

// The few calls of the ACL runtime that the comparison program makes, over the model's memory.
// Kernels finish before their launch returns, so a stream holds nothing.

#include <cstddef>
#include <cstdint>

using aclError = int;
using aclrtStream = void*;

inline constexpr aclError ACL_SUCCESS = 0;
inline constexpr aclError ACL_ERROR_INVALID_PARAM = 100000;

enum aclrtMemMallocPolicy : std::uint8_t { ACL_MEM_MALLOC_HUGE_FIRST };
enum aclrtMemcpyKind : std::uint8_t { ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST };
enum aclrtDevAttr : std::uint8_t { ACL_DEV_ATTR_VECTOR_CORE_NUM };

aclError aclrtMalloc(void** address, std::size_t size, aclrtMemMallocPolicy policy);
aclError aclrtFree(void* address);
aclError aclrtMemcpy(void* to, std::size_t room, const void* from, std::size_t size,
                     aclrtMemcpyKind kind);

inline aclError aclInit(const char* /*configuration*/) { return ACL_SUCCESS; }
inline aclError aclFinalize() { return ACL_SUCCESS; }
inline const char* aclGetRecentErrMsg() { return nullptr; }
inline const char* aclrtGetSocName() { return "the host model"; }

inline aclError aclrtSetDevice(std::int32_t device) {
  return device == 0 ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}
inline aclError aclrtResetDevice(std::int32_t device) { return aclrtSetDevice(device); }

inline aclError aclrtGetDeviceInfo(std::uint32_t /*device*/, aclrtDevAttr /*attribute*/,
                                   std::int64_t* value) {
  *value = 40;
  return ACL_SUCCESS;
}

inline aclError aclrtCreateStream(aclrtStream* stream) {
  *stream = nullptr;
  return ACL_SUCCESS;
}
inline aclError aclrtSynchronizeStream(aclrtStream /*stream*/) { return ACL_SUCCESS; }
inline aclError aclrtDestroyStream(aclrtStream /*stream*/) { return ACL_SUCCESS; }
