#include "runtime/process.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

#include "base/arithmetic.h"

namespace onepass {
namespace {

namespace fs = std::filesystem;

/// One group's own limit, from the files of cgroup version 2 or 1.
std::optional<int> group_quota(const fs::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(quota, period), INT32_MAX));
}

bool names_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

/// Version 1 has a folder for each list of controllers, which may name them in any order.
fs::path cpu_hierarchy(const fs::path& top) {
  std::error_code error;
  for (fs::directory_iterator entry(top, error), end; entry != end; entry.increment(error)) {
    if (names_cpu(entry->path().filename())) return entry->path();
  }
  return top;
}

/// Linux's own record, which also covers a fork that came before this library was loaded.
bool forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  // The flags are the seventh field after the command's name, which may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

bool is_first_thread() {
#ifdef __linux__
  return syscall(SYS_gettid) == getpid();
#else
  return true;
#endif
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> least;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "id:controllers:path"; version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && !names_cpu(controllers)) continue;
    fs::path group = root / "sys/fs/cgroup";
    if (!controllers.empty()) group = cpu_hierarchy(group);
    // The path starts with "/", which stands for the top group. Every ancestor's limit holds.
    for (const fs::path& part : fs::path(path)) {
      if (part != "/") group /= part;
      if (const auto quota = group_quota(group)) least = std::min(*quota, least.value_or(*quota));
    }
  }
  return least;
}

bool came_through_fork() {
  static std::atomic<bool> forked = false;
  [[maybe_unused]] static const bool watching = [] {
    forked = forked_before_loading();
    return pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
  }();
  return forked.load(std::memory_order_relaxed) && is_first_thread();
}

}  // namespace onepass
