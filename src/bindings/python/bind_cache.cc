// The key-value cache, for onepass.torch.

#include "bindings/python/cache.h"

namespace onepass::python {

CachesInUse::~CachesInUse() {
  for (const auto& [object, held] : taken_) held->is_in_use = false;
}

KeyValueCache& CachesInUse::take(nb::handle object) {
  if (!nb::isinstance<HeldCache>(object)) {
    kCache.bad_type("needs a KeyValueCache, got ", nb::inst_name(object).c_str());
  }
  auto& held = nb::cast<HeldCache&>(object);
  if (std::ranges::find(taken_, &held, &Taken::second) != taken_.end()) return held.cache;
  if (held.is_in_use) kCache.bad_value("another call is using it. Give each thread its own copy.");
  taken_.emplace_back(nb::borrow(object), &held);
  held.is_in_use = true;
  return held.cache;
}

namespace {

using nb::handle;

nb::object new_cache(handle sequences, handle heads, handle depth, handle window, handle balance,
                     handle forgotten) {
  Call call(kCache.op());
  return nb::cast(HeldCache{{call.size("sequences", sequences), call.size("heads", heads),
                             call.size("depth", depth), call.size("window", window),
                             call.input("balance", balance), call.size("forgotten", forgotten)}});
}

void append_to_cache(handle self, handle keys, handle values, std::int64_t padding_end) {
  CachesInUse caches;
  KeyValueCache& cache = caches.take(self);
  Call call(kCache.op());
  const ConstTensor k = call.input("keys", keys);
  const ConstTensor v = call.input("values", values);
  call.run([&](const Context& /*context*/) { cache.append(k, v, padding_end); });
}

/// The results are arrays of the kind and the type of `like`.
nb::object read_cache(handle self, handle like) {
  CachesInUse caches;
  const KeyValueCache& cache = caches.take(self);
  Call call(kCache.op());
  const TensorType type{
      call.input("like", like).dtype,
      {cache.sequences(), cache.heads(), cache.length() - cache.first(), cache.layout().depth}};
  const Tensor keys = call.output("keys", type);
  const Tensor values = call.output("values", type);
  return call.run([&](const Context& /*context*/) { cache.read(keys, values); });
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<HeldCache>(module, "KeyValueCache")
      .def_prop_ro("sequences", [](handle self) { return CachesInUse().take(self).sequences(); })
      .def_prop_ro("length", [](handle self) { return CachesInUse().take(self).length(); })
      .def_prop_ro("first", [](handle self) { return CachesInUse().take(self).first(); })
      .def_prop_ro("padding_end",
                   [](handle self) { return CachesInUse().take(self).padding_end(); })
      .def_prop_ro("nbytes", [](handle self) { return CachesInUse().take(self).bytes(); })
      .def("copy", [](handle self) { return HeldCache{CachesInUse().take(self)}; })
      .def("crop", [](handle self, std::int64_t length) { CachesInUse().take(self).crop(length); })
      .def("forget", [](handle self) { CachesInUse().take(self).forget(); })
      .def("select",
           [](handle self, handle indices) {
             Call call(kCache.op());
             const ConstTensor chosen = call.integers("indices", indices);
             CachesInUse().take(self).select(chosen);
           })
      .def("append", append_to_cache)
      .def("read", read_cache);
  define(module, "new_cache", new_cache);
}

}  // namespace onepass::python
