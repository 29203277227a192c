// Sorts a call's sequences into groups, and hands the chains to the teams.

#include <algorithm>

#include "base/scalar.h"
#include "base/strided.h"
#include "cpu/recurrent/recurrent_call.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"

namespace onepass {
namespace {

/// Without lengths, or without their data, a sequence has all T steps.
std::int64_t length_of(const RecurrentInputs& in, std::int64_t index) {
  return in.lengths.data == nullptr ? in.x.shape[0] : integer_at(in.lengths, index);
}

/// Deals the sequences, longest first, to the groups in turn, which evens out their work. Each
/// group has room for plan.group_size.
void deal(const RecurrentInputs& in, const RecurrentPlan& plan, std::span<Sequence> sorted,
          Sequence* groups) {
  for (std::int64_t index = 0; Sequence& sequence : sorted) {
    // Limited again: another thread of the caller's may have changed it since it was checked.
    sequence = {index, std::clamp<std::int64_t>(length_of(in, index), 0, in.x.shape[0])};
    ++index;
  }
  std::ranges::sort(sorted, [](const Sequence& a, const Sequence& b) {
    return a.length != b.length ? a.length > b.length : a.index < b.index;
  });
  for (std::int64_t rank = 0; const Sequence& sequence : sorted) {
    groups[rank % plan.groups * plan.group_size + rank / plan.groups] = sequence;
    ++rank;
  }
}

}  // namespace

void launch_recurrent(const LayerShape& shape, const RecurrentCall& call,
                      std::string_view lengths_name, FunctionRef<const PackedLayer*&> layer,
                      const Context& context) {
  const FloatMode mode;
  const std::int64_t steps = call.in.x.shape[0];
  const std::int64_t batch = call.in.x.shape[1];
  const bool ragged = call.in.lengths.data != nullptr;
  std::int64_t total = ragged ? 0 : steps * batch;
  std::int64_t longest = ragged ? 0 : steps;
  for (std::int64_t index = 0; ragged && index < batch; ++index) {
    const std::int64_t length = length_of(call.in, index);
    if (length < 0 || length > steps) {
      shape.check.bad_value(lengths_name, "[", index, "] must be from 0 to the ", steps,
                            " steps of x, got ", length);
    }
    total += length;
    longest = std::max(longest, length);
  }

  const RecurrentPlan plan = plan_recurrent(shape, call.in.x.shape, total, longest, context);
  const bool keeps_gates = call.keeps_gates();
  Arena counter;
  static_cast<void>(ChainSpace(shape, plan, keeps_gates, counter));
  const std::int64_t team_bytes = counter.used();
  struct Parts {
    std::byte* spaces;
    std::byte* counters;
    Sequence* sorted;
    Sequence* groups;
  };
  const auto allocate_from = [&](Arena& arena) {
    return Parts{arena.take<std::byte>(plan.teams.count * team_bytes),
                 arena.take<std::byte>(plan.teams.scratch_bytes()), arena.take<Sequence>(batch),
                 arena.take<Sequence>(plan.groups * plan.group_size)};
  };
  counter = Arena();
  allocate_from(counter);

  const Plan summary{plan.teams.slices > 1 ? Strategy::kSliceH : Strategy::kSequences,
                     plan.teams.tasks(), scratch_size(counter.used())};
  launch(shape.check, call.in.x, summary, context, [&](std::byte* scratch) {
    if (batch == 0) return;
    const PackedLayer* packed = nullptr;
    layer(packed);
    Arena arena(scratch);
    const Parts parts = allocate_from(arena);
    deal(call.in, plan, {parts.sorted, static_cast<std::size_t>(batch)}, parts.groups);
    run_teams(context, plan.teams, parts.counters,
              [&](int team, std::int64_t chain, Member& member) {
                Arena own(parts.spaces + team * team_bytes);
                const std::int64_t group = chain % plan.groups;
                const auto size = static_cast<std::size_t>(ceil_div(batch - group, plan.groups));
                run_chain(*packed, call, plan, ChainSpace(shape, plan, keeps_gates, own),
                          static_cast<int>(chain / plan.groups),
                          {parts.groups + group * plan.group_size, size}, member);
              });
  });
}

}  // namespace onepass
