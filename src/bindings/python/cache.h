#pragma once

// A key-value cache as Python holds it.

#include <vector>

#include "bindings/python/call.h"
#include "cpu/cache/key_value_cache.h"

namespace onepass::python {

struct HeldCache {
  KeyValueCache cache;
  bool is_in_use = false;  ///< The GIL guards this, and this guards the cache.
};

/// Keeps other threads away from some caches while a call may run without the GIL.
class CachesInUse {
 public:
  CachesInUse() = default;
  CachesInUse(const CachesInUse&) = delete;
  CachesInUse& operator=(const CachesInUse&) = delete;
  ~CachesInUse();

  /// Throws Error if another call is using it.
  KeyValueCache& take(nb::handle object);

 private:
  using Taken = std::pair<nb::object, HeldCache*>;

  std::vector<Taken> taken_;
};

}  // namespace onepass::python
