// Times one case against oneDNN's fastest form of it, in interleaved rounds.
// `onepass bench --onednn` runs this program for each case that oneDNN has an operator for.

#include <benchmark/benchmark.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <iostream>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "contest.h"

// Declared here, because its header belongs to the compiler and other tools cannot read it.
extern "C" void omp_set_num_threads(int);

namespace onepass::bench {
namespace {

constexpr std::string_view kUsage =
    "usage: onepass_onednn OPERATOR SHAPE TYPE THREADS ROUNDS SECONDS [--benchmark_...]\n"
    "OPERATOR is layer_norm, rms_norm, group_norm[_silu][_last] or lstm\n";

Sizes parse_shape(const std::string& text) {
  Sizes shape;
  std::istringstream stream(text);
  for (std::string size; std::getline(stream, size, 'x');) shape.push_back(std::stoll(size));
  return shape;
}

Contest contest_named(std::string_view name, const Sizes& shape, DType dtype) {
  const auto require_rank = [&](std::size_t rank) {
    if (shape.size() == rank) return;
    throw std::invalid_argument(std::string(name) + " takes " + std::to_string(rank) + " sizes");
  };
  if (name == "layer_norm" || name == "rms_norm") {
    require_rank(2);
    return row_norm_contest(shape, dtype, name == "layer_norm");
  }
  if (name.starts_with("group_norm")) {
    require_rank(4);
    return group_norm_contest(shape, dtype, name.ends_with("_last"),
                              name.starts_with("group_norm_silu"));
  }
  if (name != "lstm") throw std::invalid_argument("there is no operator " + std::string(name));
  require_rank(5);
  return lstm_contest(shape, dtype);
}

/// The least time of a call, over about `duration` seconds.
double least_seconds(const Call& call, double duration) {
  double least = std::numeric_limits<double>::infinity();
  for (double spent = 0; spent < duration;) {
    const auto start = std::chrono::steady_clock::now();
    call();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    least = std::min(least, time.count());
    spent += time.count();
  }
  return least;
}

/// Returns the form and its time. Throws if a form computes something else than we do.
std::pair<const Form&, double> fastest_form(const Contest& contest, double duration) {
  contest.ours();
  const std::vector<float> expected = floats(contest.output);
  const double bound = contest.tolerance * std::ranges::max(expected);
  const Form* best = nullptr;
  double best_time = std::numeric_limits<double>::infinity();
  for (const Form& form : contest.forms) {
    std::memset(contest.output.get_data_handle(), 0, contest.output.get_desc().get_size());
    double time = least_seconds(form.call, duration);
    if (!std::ranges::equal(floats(contest.output), expected,
                            [&](float a, float b) { return std::abs(a - b) <= bound; })) {
      throw std::runtime_error("oneDNN computes something else: " + form.name);
    }
    if (time < 3 * best_time) time = std::min(time, least_seconds(form.call, duration));
    if (time < best_time) std::tie(best, best_time) = std::pair(&form, time);
  }
  if (best == nullptr) throw std::runtime_error("oneDNN has no kernel for this case");
  return {*best, best_time};
}

void add_round(const char* name, const Call& call, double duration) {
  benchmark::RegisterBenchmark(name,
                               [&call](benchmark::State& state) {
                                 while (state.KeepRunning()) call();
                               })
      ->UseRealTime()
      ->MinTime(duration)
      ->Unit(benchmark::kMicrosecond);
}

void run(const std::vector<std::string>& arguments) {
  const int threads = std::stoi(arguments[3]);
  const double duration = std::stod(arguments[5]);
  set_num_threads(threads);
  omp_set_num_threads(threads);
  const Contest contest =
      contest_named(arguments[0], parse_shape(arguments[1]), dtype_named(arguments[2]));
  const auto [form, time] = fastest_form(contest, duration);
  // For a type that the processor lacks, oneDNN has only a plain loop, which takes seconds.
  const bool far_behind = time > 20 * least_seconds(contest.ours, duration);
  const int rounds = far_behind ? 1 : std::stoi(arguments[4]);
  const dnnl::version_t& version = *dnnl::version();
  benchmark::AddCustomContext("onednn", std::to_string(version.major) + "." +
                                            std::to_string(version.minor) + ", " + form.name);
  for (int round = 0; round < rounds; ++round) {
    if (round % 2 == 1) add_round("onednn", form.call, duration);
    add_round("ours", contest.ours, duration);
    if (round % 2 == 0) add_round("onednn", form.call, duration);
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace onepass::bench

int main(int count, char** arguments) try {
  benchmark::Initialize(&count, arguments);
  if (count != 7) {
    std::cerr << onepass::bench::kUsage;
    return 2;
  }
  onepass::bench::run({arguments + 1, arguments + count});
  return 0;
} catch (const std::exception& error) {
  std::cerr << "onepass_onednn: " << error.what() << '\n';
  return 1;
}
