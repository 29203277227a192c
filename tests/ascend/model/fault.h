#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace onepass::model {

/// Something that a device would refuse, or do wrongly without a word.
class Fault : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    kOverflow,       ///< of a core's memory, or of one buffer in it
    kAlignment,      ///< of an operand in a core's memory
    kType,           ///< an element type or a cast that the call lacks
    kArgument,       ///< a count out of range, or operands that partly overlap
    kQueue,          ///< misuse of a queue or a flag, or a leak
    kUninitialized,  ///< a read of what nothing wrote
    kUnordered,      ///< two pipes meet on one address without synchronization
    kOutside,        ///< of a tensor in global memory
    kCores,          ///< two cores meet on one address with no flag between, and one writes
    kDeadlock,       ///< cores wait for flags that none of them will set
  };

  Fault(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

inline void require(bool holds, Fault::Kind kind, const char* message) {
  if (!holds) throw Fault(kind, message);
}

}  // namespace onepass::model
