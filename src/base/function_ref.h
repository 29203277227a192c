#pragma once

namespace onepass {

/// A borrowed callable, for passing a lambda down without a template or an allocation.
template <class... Args>
class FunctionRef {
 public:
  template <class F>
  FunctionRef(const F& function)  // NOLINT(google-explicit-constructor)
      : object_(&function),
        call_([](const void* object, Args... args) { (*static_cast<const F*>(object))(args...); }) {
  }

  void operator()(Args... args) const { call_(object_, args...); }

 private:
  const void* object_;
  void (*call_)(const void*, Args...);
};

}  // namespace onepass
