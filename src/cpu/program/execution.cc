#include "cpu/program/execution.h"

#include <algorithm>

#include "cpu/simd/line.h"

namespace onepass::program {
namespace {

constexpr auto kTile = static_cast<std::size_t>(Level::kTile);
constexpr auto kBlock = static_cast<std::size_t>(Level::kBlock);
constexpr auto kRun = static_cast<std::size_t>(Level::kRun);

const TileOp& tile_op(const PlacedOp& placed) { return static_cast<const TileOp&>(*placed.op); }

/// Points at the operand where the kernels can read it as it lies, and else at a copy in `numbers`.
cpu::Operand read_vector(const Vector& vector, const Batch& batch, float* numbers) {
  const auto [runs, size] = vector.extent;
  if (!vector.operand) {
    std::fill_n(numbers, size, vector.factor);
    return cpu::float_rows(numbers);
  }
  const ConstTensor& given = batch.operand(*vector.operand);
  const auto stride = [&](int axis) {
    return given.shape.rank() < -axis || given.shape[axis] == 1 ? 0 : given.stride(axis);
  };
  if (given.dtype == DType::kFloat32 && stride(-1) == 1 && vector.factor == 1) {
    return {bytes_of(given), 4 * stride(-2), 0, DType::kFloat32, false};
  }
  const std::int64_t count = stride(-2) == 0 ? 1 : runs;
  Line({given.data, given.dtype, {size}, {stride(-1)}}, 0)
      .read({count, size}, stride(-2) * size_of(given.dtype), numbers, size);
  if (vector.factor != 1) {
    std::for_each_n(numbers, count * size, [&](float& number) { number *= vector.factor; });
  }
  return cpu::float_rows(numbers, count == 1 ? 0 : size);
}

}  // namespace

Execution::Execution(const Graph& graph, const Layout& layout, const Batch& batch,
                     const Schedule& schedule)
    : graph_(graph),
      layout_(layout),
      batch_(batch),
      schedule_(schedule),
      tile_bytes_(schedule.tile_rows() * layout.bytes_at(Level::kTile)) {
  const int members = schedule.teams().slices;
  for (const Range& sequences : schedule.runs()) {
    const Range rows = batch.rows_of(sequences);
    run_rows_ = std::max(run_rows_, rows.count);
    for (const Segment& segment : layout.segments) {
      if (segment.attends()) {
        const auto [shared, member] = segment.attention().scratch_bytes(batch, sequences, members);
        shared_bytes_ = std::max(shared_bytes_, round_up(shared, kCacheLine));
        member_bytes_ = std::max(member_bytes_, member);
      } else {
        const Blocks blocks = schedule.blocks_of(segment, rows);
        block_rows_ = std::max(block_rows_, blocks.rows.tallest() * (blocks.are_own ? members : 1));
      }
    }
  }
  for (const auto& op : graph.ops) {
    if (op->traits.kind == Op::Kind::kAttention) continue;
    const std::int64_t rows = std::max(schedule.tile_rows(), schedule.strip_rows());
    member_bytes_ = std::max(member_bytes_, tile_bytes_ + tile_op({op.get()}).scratch_bytes(rows));
  }
  member_bytes_ = round_up(member_bytes_, kCacheLine);
}

Execution::Space Execution::allocate_space(Arena& arena) const {
  const Teams& teams = schedule_.teams();
  std::int64_t numbers = 0;
  for (const Vector& vector : graph_.vectors) numbers += vector.extent.rows * vector.extent.columns;
  return {
      .teams = arena.take<std::byte>(teams.scratch_bytes()),
      .tensors = arena.take<cpu::Operand>(std::ssize(layout_.storages)),
      .vectors = arena.take<cpu::Operand>(std::ssize(graph_.vectors)),
      .numbers = arena.take<float>(numbers),
      .runs = arena.take<std::byte>(teams.count * run_rows_ * layout_.bytes_at(Level::kRun)),
      .blocks = arena.take<std::byte>(teams.count * block_rows_ * layout_.bytes_at(Level::kBlock)),
      .shared = arena.take<std::byte>(teams.count * shared_bytes_),
      .members = arena.take<std::byte>(teams.tasks() * member_bytes_)};
}

std::int64_t Execution::scratch_bytes() const {
  Arena counter;
  allocate_space(counter);
  return counter.used();
}

void Execution::start(std::byte* scratch) {
  Arena arena(scratch);
  space_ = allocate_space(arena);
  std::ranges::transform(layout_.storages, space_.tensors, [&](const Storage& storage) {
    return storage.input    ? plain_rows(batch_.in.rows[*storage.input])
           : storage.result ? plain_rows(batch_.out[*storage.result])
                            : cpu::Operand{};
  });
  float* numbers = space_.numbers;
  cpu::Operand* next = space_.vectors;
  for (const Vector& vector : graph_.vectors) {
    *next++ = read_vector(vector, batch_, numbers);
    numbers += vector.extent.rows * vector.extent.columns;
  }
}

Tile Execution::open(const PlacedOp& placed, const Rooms& rooms, Range rows, Range columns,
                     std::byte* scratch) const {
  const auto at = [&](const Place& place) -> cpu::Operand {
    if (!place.storage) return {};
    const cpu::Operand& tensor = space_.tensors[*place.storage];
    if (tensor.present()) return tensor.row(rows.first).column(place.column);
    const Storage& storage = layout_.storages[*place.storage];
    const Room& room = rooms[static_cast<std::size_t>(storage.level)];
    const cpu::Operand all{room.data + room.rows * storage.offset, storage.stride, 0,
                           DType::kFloat32, false};
    return all.row(rows.first - room.first).column(place.column);
  };
  return {.batch = batch_,
          .rows = rows,
          .columns = columns,
          .in = {at(placed.in[0]), at(placed.in[1]), at(placed.in[2])},
          .out = {at(placed.out[0]), at(placed.out[1])},
          .vectors = space_.vectors,
          .scratch = scratch};
}

void Execution::run_chain(const Chain& chain, Rooms rooms, Range rows, Range columns,
                          std::byte* scratch) const {
  rooms[kTile] = {scratch, rows.first, schedule_.tile_rows()};
  for (const PlacedOp& placed : chain.ops) {
    const std::int64_t first = std::max<std::int64_t>(columns.first - placed.column, 0);
    const std::int64_t end = std::min(columns.end() - placed.column, placed.op->traits.width);
    if (first >= end) continue;
    tile_op(placed).run(open(placed, rooms, rows, {first, end - first}, scratch + tile_bytes_));
  }
}

void Execution::run_block(const Segment& segment, const Rooms& rooms, Range rows,
                          const Team& team) const {
  for (const Stage& stage : segment.stages) {
    if (stage.kind == Op::Kind::kRows) {
      const Parts tiles = schedule_.tiles_of(rows, team.members);
      team.share(tiles.count(), [&](int member, std::int64_t piece) {
        run_chain(stage.chains[0], rooms, tiles[piece], {0, INT64_MAX}, team.scratch_of(member));
      });
      continue;
    }
    // The tiles of a strip follow each other, so that its weights are fetched once.
    const Strips strips = schedule_.strips_of(stage, rows, team.members);
    team.share(strips.tiles_in(stage), [&](int member, std::int64_t piece) {
      std::int64_t strip = piece / strips.rows.count();
      const Chain* chain = stage.chains.data();
      for (; strip >= strips.count_in(*chain); ++chain) strip -= strips.count_in(*chain);
      const std::int64_t width = strips.width_in(*chain);
      run_chain(*chain, rooms, strips.rows[piece % strips.rows.count()], {strip * width, width},
                team.scratch_of(member));
    });
  }
}

void Execution::run(int team, Range sequences, Share share) const {
  const int members = schedule_.teams().slices;
  const Team all{members, share, space_.members + team * member_bytes_ * members, member_bytes_};
  const Range rows = batch_.rows_of(sequences);
  const std::int64_t block_bytes = layout_.bytes_at(Level::kBlock);
  Rooms rooms;
  rooms[kRun] = {space_.runs + team * run_rows_ * layout_.bytes_at(Level::kRun), rows.first,
                 rows.count};
  for (const Segment& segment : layout_.segments) {
    if (segment.attends()) {
      const Tile tile = open(segment.stages[0].chains[0].ops[0], rooms, rows, {},
                             space_.shared + team * shared_bytes_);
      segment.attention().run(tile, sequences, all);
      continue;
    }
    const Blocks blocks = schedule_.blocks_of(segment, rows);
    const std::int64_t height = blocks.rows.tallest();
    const auto pass = [&](std::int64_t index, int owner, const Team& workers) {
      Rooms own = rooms;
      own[kBlock] = {space_.blocks + (team * block_rows_ + owner * height) * block_bytes,
                     blocks.rows[index].first, height};
      run_block(segment, own, blocks.rows[index], workers);
    };
    if (blocks.are_own) {
      share(blocks.rows.count(), [&](int member, std::int64_t index) {
        pass(index, member, {1, kInTurn, all.scratch_of(member), 0});
      });
    } else {
      for (std::int64_t index = 0; index < blocks.rows.count(); ++index) pass(index, 0, all);
    }
  }
}

}  // namespace onepass::program
