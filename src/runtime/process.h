#pragma once

// What the operating system allows this process.

#include <filesystem>
#include <optional>

namespace onepass {

/// The CPUs' worth of time that the process's control groups allow, rounded up, if they set a
/// limit. `root` stands for "/".
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

/// Whether this thread is the one that a fork copied, with no exec since. GNU OpenMP keeps a pool
/// for each thread that starts a region, and hangs if that pool was left behind in the parent.
bool came_through_fork();

}  // namespace onepass
