#pragma once

// Teams: tasks that work through one chain of dependent phases together. There is no barrier. A
// member waits only for pieces that another has already claimed, and takes over those that nobody
// has, so one task alone completes the chain.

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/function_ref.h"
#include "onepass/context.h"

namespace onepass {

/// How chains are shared out. With several slices, each team has exactly one chain.
struct Teams {
  std::int64_t chains = 1;
  int count = 1;
  int slices = 1;  ///< members of a team, and pieces in each phase

  int tasks() const { return count * slices; }
  /// What run_teams needs, from a cache line on.
  std::int64_t scratch_bytes() const;
};

/// One task's place in a team. Every member calls phase() the same number of times.
class Member {
 public:
  /// Returns once piece(slice) has run for every slice, on whichever members claimed them.
  void phase(FunctionRef<int> piece);

  /// A phase of any number of pieces, with body(slice, piece) for each. As in parallel_for, a
  /// slice works through its own share of them, and then helps with the others' shares.
  void share(std::int64_t pieces, FunctionRef<int, std::int64_t> body);

  /// False once it has left the rest of the chain to another member. phase() then does nothing.
  bool active() const { return active_; }

 private:
  friend void run_teams(const Context& context, const Teams& teams, std::byte* scratch,
                        FunctionRef<int, std::int64_t, Member&> body);
  struct Shared;

  Member(Shared* shared, int slices, int index) : shared_(shared), slices_(slices), index_(index) {}
  bool take(int slice, FunctionRef<int> piece);
  bool await(int slice, FunctionRef<int> piece);

  Shared* shared_;
  int slices_;
  int index_;
  std::int64_t phase_ = 0;
  std::int64_t pieces_ = 0;  ///< that have been shared so far
  bool active_ = true;
  bool covering_ = false;  ///< whether it had to run another's piece in the last phase
  std::chrono::steady_clock::time_point joined_{};
  std::chrono::nanoseconds stalled_{};
};

/// Calls body(team, chain, member) for every member of the team that has each chain, in one
/// parallel region, as run_tasks does.
void run_teams(const Context& context, const Teams& teams, std::byte* scratch,
               FunctionRef<int, std::int64_t, Member&> body);

}  // namespace onepass
