#pragma once

// What the operating system allows this process.

#include <filesystem>
#include <optional>

namespace onepass {

/// The CPUs' worth of time that the process's control groups allow, rounded up, if they set a
/// limit. `root` stands for "/".
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

/// Whether this process was forked and has not called exec. GNU OpenMP hangs in such a child if
/// its parent had started the pool.
bool is_forked_child();

}  // namespace onepass
