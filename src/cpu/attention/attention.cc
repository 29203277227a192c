// attention's plan: it indexes the mask, and shares out the blocks of queries.

#include "schema/attention.h"

#include <algorithm>

#include "cpu/attention/attention_call.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

/// Nanoseconds on one core: for a multiplication, and for an element that is staged.
constexpr double kPerProduct = 0.025;
constexpr double kPerHeadElement = 0.25;
/// One task scans a mask of fewer bytes sooner than several would.
constexpr std::int64_t kLeastSharedMask = 1 << 16;

}  // namespace

double attention_work(const AttentionShape& shape, const SequenceTotals& totals) {
  const auto sequences = static_cast<double>(shape.packed ? 1 : shape.sequences);
  const auto tokens = sequences * static_cast<double>(shape.queries + shape.keys);
  return static_cast<double>(shape.heads) * static_cast<double>(shape.depth + shape.value_depth) *
         (kPerProduct * totals.pairs + kPerHeadElement * tokens);
}

AttentionCall::AttentionCall(const AttentionInputs& in, const Tensor& y,
                             const AttentionOptions& options, const AttentionShape& shape,
                             std::int64_t longest, int tasks)
    : in_(in),
      shape_(shape),
      blocking_(in, shape, longest, tasks),
      mask_(in, shape),
      rounded_(in, shape, options, mask_),
      blocks_(in, y, shape, options, mask_, rounded_) {
  Arena counter;
  allocate(counter);
  allocated_ = counter.used();
}

void AttentionCall::allocate(Arena& arena) {
  if (in_.mask) mask_.allocate(arena);
  if (rounded_.is_on()) rounded_.allocate(arena);
}

std::int64_t AttentionCall::prepare(std::byte* shared, Share share) {
  const std::int64_t pieces = blocking_.adopt(shared);
  Arena arena(shared + blocking_.index_bytes());
  allocate(arena);
  if (in_.mask && pieces > 0) {
    index_mask(pieces, share);
  } else if (blocking_.index_bytes() > 0) {
    share(1, [&](int /*task*/, std::int64_t /*piece*/) { blocking_.index(); });
  }
  if (rounded_.is_on()) {
    share(pieces, [&](int /*task*/, std::int64_t piece) { rounded_.round(blocking_[piece]); });
  }
  return pieces;
}

void AttentionCall::index_mask(std::int64_t pieces, Share share) const {
  const auto once = [&](const auto& body) {
    share(1, [&](int /*task*/, std::int64_t /*piece*/) { body(); });
  };
  const auto start = [&] {
    blocking_.index();
    mask_.clear();
  };
  const auto scan = [&](int /*task*/, std::int64_t piece) { mask_.scan(blocking_[piece]); };
  const auto finish = [&] {
    for (std::int64_t index = 0; index < shape_.sequences; ++index) {
      mask_.finish(blocking_.sequence(index));
    }
  };
  if (in_.mask.shape.elements() * size_of(in_.mask.dtype) < kLeastSharedMask) {
    once([&] {
      start();
      kInTurn(pieces, scan);
      finish();
    });
  } else {
    once(start);
    share(pieces, scan);
    once(finish);
  }
}

void attention(const AttentionInputs& in, const Tensor& y, const AttentionOptions& options,
               const Context& context) {
  const AttentionShape shape = check_attention(in, options);
  kAttention.memory({{"q", in.q}}, {{"y", y, shape.y}}, context);
  kAttention.memory({{"k", in.k},
                     {"v", in.v},
                     {"lengths", in.lengths},
                     {"bias", in.bias},
                     {"positions", in.positions},
                     {"mask", in.mask}},
                    {{"y", y, shape.y, false}}, context);
  const SequenceTotals totals = check_sequences(in, shape);

  const FloatMode mode;
  const int tasks = task_count(context, attention_work(shape, totals));
  AttentionCall call(in, y, options, shape, totals.longest, tasks);
  const std::int64_t task_bytes = call.task_bytes();
  const Plan plan{Strategy::kNormal, tasks, scratch_size(call.shared_bytes() + tasks * task_bytes)};
  launch(kAttention, in.q, plan, context, [&](std::byte* scratch) {
    std::byte* const spaces = scratch + call.shared_bytes();
    const auto share = [&](std::int64_t pieces, FunctionRef<int, std::int64_t> body) {
      parallel_for(context, tasks, pieces, body);
    };
    share(call.prepare(scratch, share),
          [&](int task, std::int64_t piece) { call.run(piece, spaces + task * task_bytes); });
  });
}

}  // namespace onepass
