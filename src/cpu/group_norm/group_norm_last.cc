// group_norm for channels-last tensors. A sample is cut into slabs of pixels, by its shape alone;
// each slab gives partial moments for every group, and these are merged in order.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/group_norm/group_norm.h"
#include "cpu/rows/row_plan.h"
#include "runtime/buffer.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

using cpu::Moments;

/// Pixels with fewer channels than this are measured several to a row, to fill the vectors.
constexpr std::int64_t kNarrow = 64;
static_assert(cpu::kFewPixels <= 64, "a small sample must be one slab");
/// How far ahead of the element being normalized the kernel prefetches, in bytes.
constexpr std::int64_t kPrefetchDistance = 2048;

/// [N, C, *] as [N, *, C].
ConstTensor by_pixels(const ConstTensor& tensor) {
  ConstTensor view(tensor.data, tensor.dtype, {}, {});
  const int rank = tensor.shape.rank();
  for (int index = 0; index < rank; ++index) {
    const int axis = index == 0 ? 0 : index == rank - 1 ? 1 : index + 1;
    view.shape.push_back(tensor.shape[axis]);
    view.strides[static_cast<std::size_t>(index)] = tensor.stride(axis);
  }
  return view;
}

/// Long enough to repay the work on each channel, short enough that a sample feeds many threads.
std::int64_t slab_pixels(std::int64_t pixels, std::int64_t channels) {
  const std::int64_t least = std::max<std::int64_t>(64, 65536 / channels);
  return std::min(pixels, round_up(std::max(least, std::min<std::int64_t>(pixels / 16, 1024)), 64));
}

void store_statistic(const Tensor& tensor, std::int64_t sample, std::int64_t group, float value) {
  if (!tensor) return;
  std::memcpy(bytes_of(tensor) + (sample * tensor.stride(0) + group * tensor.stride(1)) * 4, &value,
              4);
}

/// One task's tables, each with an entry for each channel and some padding.
struct Workspace {
  Workspace(Arena& arena, std::int64_t entries, std::int64_t staging_bytes)
      : staging(arena.take<std::byte>(staging_bytes)),
        means(arena.take<double>(entries)),
        squares(arena.take<double>(entries)),
        norms(arena.take<cpu::Normalizer>(entries)) {
    for (float** table : {&pivots, &bias, &gamma, &beta, &prescale, &gain, &mean, &weight, &offset})
      *table = arena.take<float>(entries);
  }

  std::byte* staging;
  double* means;
  double* squares;
  cpu::Normalizer* norms;
  float *pivots, *bias, *gamma, *beta, *prescale, *gain, *mean, *weight, *offset;
  cpu::ChannelTables tables{};  ///< of the sample being written
};

class ChannelsLast {
 public:
  ChannelsLast(const GroupNormCall& call, const ConstTensor& x, const Context& context)
      : call_(call),
        parameters_(call.parameters),
        context_(context),
        grid_(x.shape, 1),
        x_(grid_.input(x)),
        y_(grid_.output(by_pixels(call.out.y))),
        channels_(x.shape[-1]),
        entries_(std::max(channels_, kNarrow) + cpu::kLongestChunk),
        slab_(slab_pixels(parameters_.pixels, channels_)),
        slabs_(ceil_div(parameters_.pixels, slab_)) {
    if (should_stream(grid_)) grid_.stream_outputs();
    const std::int64_t samples = grid_.rows();
    const int threads =
        task_count(context, call.cost() * static_cast<double>(samples * grid_.columns()));
    // Tasks take whole samples where those share out evenly, and slabs otherwise.
    shares_samples_ = slabs_ > 1 && samples % threads != 0 && samples < 8 * threads;
    tasks_ =
        static_cast<int>(std::min<std::int64_t>(threads, samples * (shares_samples_ ? slabs_ : 1)));
    batch_ = std::clamp<std::int64_t>(cached_bytes(threads) / (grid_.columns() * size_of(x.dtype)),
                                      1, samples);
    Arena counter;
    workspace(counter);
    task_bytes_ = counter.used();
  }

  void run() const {
    const std::int64_t partials = (shares_samples_ ? batch_ : tasks_) * partials_stride();
    const std::int64_t bytes =
        tasks_ * task_bytes_ + partials * static_cast<std::int64_t>(sizeof(Moments));
    const Plan plan{shares_samples_ ? Strategy::kSliceD : Strategy::kSingleRow, tasks_,
                    scratch_size(bytes)};
    launch(call_.check, call_.x, plan, context_, [&](std::byte* scratch) {
      auto* moments = reinterpret_cast<Moments*>(scratch + tasks_ * task_bytes_);
      if (!shares_samples_) return run_samples(scratch, moments);
      for (std::int64_t first = 0; first < grid_.rows(); first += batch_) {
        run_slabs(first, std::min(batch_, grid_.rows() - first), scratch, moments);
      }
    });
  }

 private:
  /// Moments for one sample: each slab's groups, rounded up to whole cache lines.
  std::int64_t partials_stride() const { return round_up(slabs_ * parameters_.groups, 8); }

  Workspace workspace(Arena& arena) const {
    return {arena, entries_, grid_.scratch_bytes({1, slab_ * channels_})};
  }

  /// Calls body(workspace, task, index, new_sample) for each index in [0, count), in contiguous
  /// shares. index / per_sample counts samples from `first`; the workspace holds that sample's
  /// parameters.
  template <class Body>
  void share_out(std::int64_t first, std::int64_t count, std::int64_t per_sample,
                 std::byte* scratch, const Body& body) const {
    run_tasks(context_, tasks_, [&](int task) {
      Arena arena(scratch + task * task_bytes_);
      Workspace space = workspace(arena);
      const std::int64_t begin = count * task / tasks_;
      for (std::int64_t index = begin; index < count * (task + 1) / tasks_; ++index) {
        const bool new_sample = index == begin || index % per_sample == 0;
        if (new_sample) read_parameters(space, first + index / per_sample, index == begin);
        body(space, task, index, new_sample);
      }
      cpu::fence_streams();
    });
  }

  void run_samples(std::byte* scratch, Moments* moments) const {
    share_out(0, grid_.rows(), 1, scratch,
              [&](Workspace& space, int task, std::int64_t sample, bool /*new_sample*/) {
                if (run_small(space, sample)) return;
                Moments* partials = moments + task * partials_stride();
                for (std::int64_t slab = 0; slab < slabs_; ++slab)
                  measure(space, sample, slab, partials);
                prepare(space, sample, partials, true);
                // Backwards, since the slabs read last are the likeliest to be in the cache.
                for (std::int64_t slab = slabs_ - 1; slab >= 0; --slab) write(space, sample, slab);
              });
  }

  /// Does a whole sample the short way, if it is small and ordinary.
  bool run_small(const Workspace& space, std::int64_t sample) const {
    if (parameters_.pixels > cpu::kFewPixels || parameters_.groups > cpu::kMaxTileRows ||
        channels_ > cpu::kMostTabled || parameters_.bias.present()) {
      return false;
    }
    Tile tile;
    open(tile, space, sample, 0);
    cpu::Operand x = tile[x_];
    x.stride = channels_ * size_of(x.dtype);
    cpu::RowStates::Storage storage;
    const cpu::RowStates states(storage);
    if (!cpu::fold_sample({x,
                           parameters_.pixels,
                           {parameters_.groups, parameters_.group_channels},
                           space.gamma,
                           space.beta,
                           space.weight,
                           space.offset},
                          call_.epsilon, states)) {
      return false;
    }
    for (std::int64_t group = 0; call_.out.mean && group < parameters_.groups; ++group) {
      report(sample, group, states[group]);
    }
    for (float* table : {space.weight, space.offset}) wrap(table);
    cpu::normalize_pixels(tile[x_], tile[y_], tile.extent.columns, tables_of(space, true),
                          parameters_.activation);
    grid_.close(tile);
    return true;
  }

  void run_slabs(std::int64_t first, std::int64_t samples, std::byte* scratch,
                 Moments* moments) const {
    const auto partials = [&](std::int64_t index) {
      return moments + index / slabs_ * partials_stride();
    };
    share_out(first, samples * slabs_, slabs_, scratch,
              [&](Workspace& space, int /*task*/, std::int64_t index, bool /*new_sample*/) {
                measure(space, first + index / slabs_, index % slabs_, partials(index));
              });
    share_out(first, samples * slabs_, slabs_, scratch,
              [&](Workspace& space, int /*task*/, std::int64_t index, bool new_sample) {
                const std::int64_t sample = first + index / slabs_;
                if (new_sample) prepare(space, sample, partials(index), index % slabs_ == 0);
                write(space, sample, index % slabs_);
              });
  }

  /// Fills a table's padding with its channels over again.
  void wrap(float* table) const {
    for (std::int64_t filled = channels_; filled < entries_; filled *= 2) {
      std::copy_n(table, std::min(filled, entries_ - filled), table + filled);
    }
  }

  void read_parameters(const Workspace& space, std::int64_t sample, bool all) const {
    const auto read = [&](const cpu::ChannelValues values, float offset, float* table) {
      if (!all && values.sample_stride == 0) return;
      values.read(sample, 0, channels_, table);
      if (offset != 0) std::for_each_n(table, channels_, [&](float& value) { value += offset; });
    };
    read(parameters_.gamma, parameters_.gamma_offset, space.gamma);
    read(parameters_.beta, 0, space.beta);
    if (!parameters_.bias.present()) return;
    read(parameters_.bias, 0, space.bias);
    wrap(space.bias);
  }

  void open(Tile& tile, const Workspace& space, std::int64_t sample, std::int64_t slab) const {
    tile.row = sample;
    tile.column = slab * slab_ * channels_;
    tile.extent = {1, std::min(slab_ * channels_, grid_.columns() - tile.column)};
    grid_.open(tile, tile, space.staging);
  }

  void measure(const Workspace& space, std::int64_t sample, std::int64_t slab,
               Moments* partials) const {
    Tile tile;
    open(tile, space, sample, slab);
    partials += slab * parameters_.groups;
    std::fill_n(partials, parameters_.groups, Moments{});
    cpu::Operand x = tile[x_];
    std::int64_t pixels = tile.extent.columns / channels_;
    // Rows of `joined` pixels, and then the pixels left over.
    for (std::int64_t joined = std::max<std::int64_t>(kNarrow / channels_, 1); pixels > 0;
         joined = pixels) {
      const cpu::Extent extent{pixels / joined, joined * channels_};
      if (extent.rows == 0) continue;
      cpu::measure_columns(x, extent,
                           {parameters_.bias.present() ? space.bias : nullptr, space.pivots,
                            space.means, space.squares});
      for (std::int64_t column = 0; column < extent.columns; column += channels_) {
        merge_channels(space.means + column, space.squares + column,
                       static_cast<double>(extent.rows), partials);
      }
      pixels -= extent.rows * joined;
      x.data += extent.rows * extent.columns * size_of(x.dtype);
    }
  }

  /// Merges the moments of each channel, over `count` pixels, into those of its group.
  void merge_channels(const double* means, const double* squares, double count,
                      Moments* groups) const {
    const std::int64_t members = parameters_.group_channels;
    const auto size = static_cast<double>(members);
    for (std::int64_t group = 0; group < parameters_.groups;
         ++group, means += members, squares += members) {
      const double mean = std::reduce(means, means + members) / size;
      const double between =
          std::transform_reduce(means, means + members, 0.0, std::plus(),
                                [&](double value) { return (value - mean) * (value - mean); });
      groups[group].merge(
          {count * size, mean, std::reduce(squares, squares + members) + count * between});
    }
  }

  /// Merges a sample's partials and builds its tables. With `reports`, writes its statistics.
  void prepare(Workspace& space, std::int64_t sample, const Moments* partials, bool reports) const {
    const std::int64_t members = parameters_.group_channels;
    bool folded = !parameters_.bias.present() && cpu::all_fold(space.gamma, channels_);
    for (std::int64_t group = 0; group < parameters_.groups; ++group) {
      Moments total{};
      for (std::int64_t slab = 0; slab < slabs_; ++slab)
        total.merge(partials[slab * parameters_.groups + group]);
      const cpu::RowState state = cpu::norm_state(total, call_.epsilon);
      if (reports) report(sample, group, state);
      folded &= cpu::folds(state.norm, state.scalars[0], state.scalars[1]);
      space.norms[group] = state.norm;
    }
    if (folded) {
      cpu::fold_groups(space.norms, {parameters_.groups, members}, space.gamma, space.beta,
                       space.weight, space.offset);
    }
    for (std::int64_t channel = 0; !folded && channel < channels_;) {
      const cpu::Normalizer norm = space.norms[channel / members];
      for (const std::int64_t end = channel + members; channel < end; ++channel) {
        space.prescale[channel] = norm.prescale;
        space.mean[channel] = norm.mean;
        space.gain[channel] = norm.gain;
        space.weight[channel] = space.gamma[channel];
        space.offset[channel] = space.beta[channel] + norm.shift * space.gamma[channel];
      }
    }
    for (float* table : {space.weight, space.offset}) wrap(table);
    if (!folded) {
      for (float* table : {space.prescale, space.mean, space.gain}) wrap(table);
    }
    space.tables = tables_of(space, folded);
  }

  void report(std::int64_t sample, std::int64_t group, const cpu::RowState& state) const {
    store_statistic(call_.out.mean, sample, group, state.scalars[0]);
    store_statistic(call_.out.variance, sample, group, state.scalars[1]);
  }

  cpu::ChannelTables tables_of(const Workspace& space, bool folded) const {
    return {channels_,      folded,      parameters_.bias.present() ? space.bias : nullptr,
            space.prescale, space.mean,  space.gain,
            space.weight,   space.offset};
  }

  void write(const Workspace& space, std::int64_t sample, std::int64_t slab) const {
    Tile tile;
    open(tile, space, sample, slab);
    cpu::Operand x = tile[x_];
    if (slab + 2 < slabs_) x.ahead = kPrefetchDistance;
    cpu::normalize_pixels(x, tile[y_], tile.extent.columns, space.tables, parameters_.activation);
    grid_.close(tile);
  }

  const GroupNormCall& call_;
  const cpu::GroupParameters& parameters_;
  const Context& context_;
  RowGrid grid_;
  Slot x_, y_;
  std::int64_t channels_;
  std::int64_t entries_;
  std::int64_t slab_;  ///< pixels in a slab
  std::int64_t slabs_;
  bool shares_samples_ = false;
  int tasks_ = 1;
  std::int64_t batch_ = 1;  ///< samples whose slabs are shared out together
  std::int64_t task_bytes_ = 0;
};

}  // namespace

void run_channels_last(const GroupNormCall& call, const Context& context) {
  ChannelsLast(call, by_pixels(call.x), context).run();
}

}  // namespace onepass
