// attention's plan: it cuts a call into blocks of queries, and shares them out.

#include "schema/attention.h"

#include <algorithm>
#include <span>

#include "cpu/attention/query_block.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

/// Queries in a block, over all its heads. More of them repay staging the keys, and fewer share out
/// more evenly.
constexpr std::int64_t kMostLanes = 128;
constexpr std::int64_t kFewestLanes = 32;
constexpr std::int64_t kBlocksPerTask = 4;
/// Nanoseconds on one core: for a multiplication, and for an element that is staged.
constexpr double kPerProduct = 0.025;
constexpr double kPerHeadElement = 0.25;

double work_of(const AttentionShape& shape, const SequenceTotals& totals) {
  const auto sequences = static_cast<double>(shape.packed ? 1 : shape.sequences);
  const auto tokens = sequences * static_cast<double>(shape.queries + shape.keys);
  return static_cast<double>(shape.heads) * static_cast<double>(shape.depth + shape.value_depth) *
         (kPerProduct * totals.pairs + kPerHeadElement * tokens);
}

/// Numbers the blocks of a call: by sequence, then by head, then by query.
class Blocking {
 public:
  Blocking(const AttentionInputs& in, const AttentionShape& shape, std::int64_t longest, int tasks)
      : in_(in), shape_(shape), group_(shape.heads / shape.kv_heads) {
    const std::int64_t queries = std::max<std::int64_t>(shape.packed ? longest : shape.queries, 1);
    for (std::int64_t lanes = kMostLanes; lanes >= kFewestLanes; lanes /= 2) {
      height_ = std::min(lanes, queries);
      // The heads of a group fill the lanes that a short sequence leaves.
      heads_ = std::min(group_, lanes / height_);
      head_sets_ = shape.kv_heads * ceil_div(group_, heads_);
      const std::int64_t rows = ceil_div(shape.queries, height_);
      blocks_ = (shape.packed ? 1 : shape.sequences) * rows * head_sets_;
      if (tasks == 1 || blocks_ >= kBlocksPerTask * tasks) break;
    }
  }

  std::int64_t lanes() const { return height_ * heads_; }
  std::int64_t index_bytes() const {
    return is_ragged() ? round_up((shape_.sequences + 1) * kStartBytes, kCacheLine) : 0;
  }

  /// Notes in scratch where each sequence starts, and returns the number of blocks.
  std::int64_t index(std::byte* scratch) {
    if (!is_ragged()) return blocks_;
    starts_ = {reinterpret_cast<Start*>(scratch), static_cast<std::size_t>(shape_.sequences + 1)};
    starts_[0] = {};
    for (std::size_t i = 1; i < starts_.size(); ++i) {
      const std::int64_t length = integer_at(in_.lengths, static_cast<std::int64_t>(i - 1));
      starts_[i] = {starts_[i - 1].token + length,
                    starts_[i - 1].block + ceil_div(length, height_) * head_sets_};
    }
    return starts_.back().block;
  }

  QueryBlock operator[](std::int64_t number) const {
    QueryBlock block{0, 0, shape_.queries, shape_.keys, 0, 0, 0, 0};
    std::int64_t tokens = shape_.queries;
    if (is_ragged()) {
      const auto next = std::ranges::upper_bound(starts_, number, {}, &Start::block);
      block.sequence = next - starts_.begin() - 1;
      block.start = next[-1].token;
      tokens = next->token - block.start;
      block.queries = block.keys = tokens;
      number -= next[-1].block;
    } else {
      const std::int64_t each = ceil_div(tokens, height_) * head_sets_;
      block.sequence = number / each;
      if (in_.lengths) block.queries = block.keys = integer_at(in_.lengths, block.sequence);
      number %= each;
    }
    const std::int64_t rows = ceil_div(tokens, height_);
    block.first = number % rows * height_;
    block.count = std::min(height_, tokens - block.first);
    const std::int64_t sets = head_sets_ / shape_.kv_heads;
    const std::int64_t in_group = number / rows % sets * heads_;
    block.head = number / rows / sets * group_ + in_group;
    block.heads = std::min(heads_, group_ - in_group);
    return block;
  }

 private:
  struct Start {
    std::int64_t token;
    std::int64_t block;
  };
  static constexpr std::int64_t kStartBytes = sizeof(Start);

  bool is_ragged() const { return shape_.packed && in_.lengths; }

  const AttentionInputs& in_;
  const AttentionShape& shape_;
  std::int64_t group_;  ///< heads of q that share one of k
  std::int64_t height_ = 1;
  std::int64_t heads_ = 1;
  std::int64_t head_sets_ = 1;
  std::int64_t blocks_ = 0;  ///< if no sequence ends inside one
  std::span<Start> starts_;
};

}  // namespace

void attention(const AttentionInputs& in, const Tensor& y, const AttentionOptions& options,
               const Context& context) {
  const AttentionShape shape = check_attention(in, options);
  kAttention.memory({{"q", in.q}}, {{"y", y, shape.y}}, context);
  kAttention.memory({{"k", in.k},
                     {"v", in.v},
                     {"lengths", in.lengths},
                     {"bias", in.bias},
                     {"positions", in.positions}},
                    {{"y", y, shape.y, false}}, context);
  const SequenceTotals totals = check_sequences(in, shape);

  const FloatMode mode;
  const int tasks = task_count(context, work_of(shape, totals));
  Blocking blocking(in, shape, totals.longest, tasks);
  // The scratch does not depend on the lengths, so a plan without them is enough for any.
  const QueryBlocks blocks(in, y, shape, options, in.lengths ? kMostLanes : blocking.lanes());
  const std::int64_t task_bytes = blocks.scratch_bytes();
  const Plan plan{Strategy::kNormal, tasks,
                  scratch_size(blocking.index_bytes() + tasks * task_bytes)};
  launch(kAttention, in.q, plan, context, [&](std::byte* scratch) {
    std::byte* const spaces = scratch + blocking.index_bytes();
    parallel_for(context, tasks, blocking.index(scratch), [&](int task, std::int64_t number) {
      blocks.run(blocking[number], spaces + task * task_bytes);
    });
  });
}

}  // namespace onepass
