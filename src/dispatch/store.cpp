#include "dispatch/store.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "lang/configs.h"
#include "support/error.h"
#include "support/json.h"
#include "support/parse.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxStoreBytes = size_t{256} << 20;
constexpr size_t kMaxLineBytes = size_t{16} << 20;
constexpr size_t kMaxLineDepth = 8;
constexpr size_t kMostNotes = 20;
constexpr size_t kLongestNote = 200;

std::string problem_key(const Call& call, std::string_view arch, int compute_units) {
  const lang::Program* program = lang::program_of(call.operation());
  return format("{} {} {}", arch, compute_units,
                program ? lang::tuning_key(*program, call) : tuning_key(call));
}

// The call of a user's kernel, which has @ in its first word, is stored as its key.
std::string problem_key(const TunedProblem& problem) {
  if (problem.call.find('@') < problem.call.find(' '))
    return format("{} {} {}", problem.arch, problem.compute_units, problem.call);
  return problem_key(parse_call(problem.call), problem.arch, problem.compute_units);
}

bool is_measured(const Json& record) {
  const auto evidence = record.at("evidence").get<std::string>();
  if (evidence != "measured" && evidence != "modelled")
    fail("its evidence is {}, not measured or modelled", in_quotes(evidence));
  return evidence == "measured";
}

std::string arch_of(const Json& record) {
  return std::string(target(record.at("arch").get<std::string>()).name);
}

const Json& list_at(const Json& record, const char* key) {
  if (!record.at(key).is_array()) fail("{} is not a list", key);
  return record[key];
}

// A program that rewrites JSON may have made 12 into 12.0.
int count_of(const Json& number, std::string_view what) {
  constexpr int kMost = 1 << 30;
  const double real = number.is_number_float() ? number.get<double>() : -1;
  if (real >= 0 && real <= kMost && real == std::floor(real)) return static_cast<int>(real);
  return whole_number(number, what, 0, kMost);
}

TunedProblem read_problem(const Json& record) {
  TunedProblem problem{record.at("call"), arch_of(record), record.at("device"),
                       count_of(record.at("compute_units"), "compute_units"), is_measured(record)};
  for (const Json& pair : list_at(record, "results")) {
    Timing& timing = problem.timings.emplace_back(Timing{pair.at(0)});
    if (pair.at(1).is_string())
      timing.failure = pair[1];
    else
      timing.seconds = pair[1];
    if (timing.failure.empty() && timing.seconds <= 0) fail("a time is not positive");
  }
  std::ranges::stable_sort(problem.timings, {}, [](const Timing& timing) {
    return std::pair(!timing.failure.empty(), timing.seconds);
  });
  return problem;
}

Ranker read_ranker(const Json& record) {
  Ranker ranker{record.at("ranker"), arch_of(record), is_measured(record),
                static_cast<size_t>(count_of(record.at("depth"), "depth"))};
  record.at("kinds").get_to(ranker.kinds);
  record.at("ranges").get_to(ranker.ranges);
  record.at("features").get_to(ranker.features);
  ranker.corrects = record.value("corrects", false);
  ranker.general = record.value("general", false);
  for (const Json& nodes : list_at(record, "trees")) {
    Ranker::Tree& tree = ranker.trees.emplace_back();
    for (const Json& node : nodes) {
      if (node.is_array())
        tree.push_back({count_of(node.at(0), "a feature"), node.at(1),
                        static_cast<size_t>(count_of(node.at(2), "a node"))});
      else
        tree.push_back({.value = node});
    }
  }
  ranker.check();
  return ranker;
}

struct UsersTuning {
  std::mutex mutex;
  std::shared_ptr<const TuningStore> store;
};

// Never destroyed: another thread may still be dispatching when the process exits.
UsersTuning& users_slot() {
  static auto* slot = new UsersTuning;
  return *slot;
}

}  // namespace

TuningStore::TuningStore(std::string_view text) {
  size_t unusable = 0;
  for (size_t number = 1; !text.empty(); ++number) {
    const auto ends_line = [](char c) { return c == '\n' || c == '\r'; };
    std::string_view line(text.begin(), std::ranges::find_if(text, ends_line));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
    line = without_bom(line);
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    const auto note = [&](std::string_view why) {
      if (++unusable <= kMostNotes) notes.push_back(format("line {} is not used: {}", number, why));
    };
    try {
      // Told apart without an exception, so that a large file of something else is refused quickly.
      if (line.find("\"rocke_tuning\"") == std::string_view::npos)
        note("it is not a tuning record");
      else
        add(line);
    } catch (const Json::parse_error&) {
      note("it is cut short or damaged");
    } catch (const Json::exception& error) {
      const std::string_view why = error.what();  // after the library's own code, in brackets
      note(format("it is damaged: {}", printable(why.substr(why.find(' ') + 1, kLongestNote))));
    } catch (const Error& error) {
      note(error.what());
    }
  }
  if (unusable > kMostNotes) notes.push_back(format("nor are {} more", unusable - kMostNotes));
}

void TuningStore::add(std::string_view line) {
  if (line.size() > kMaxLineBytes) fail("it has over {} bytes", kMaxLineBytes);
  if (JsonExtent(line).depth > kMaxLineDepth) fail("it is nested more than {} deep", kMaxLineDepth);
  const Json record = Json::parse(line);
  if (const int version = count_of(record.at("rocke_tuning"), "rocke_tuning");
      version != kTuningFormat)
    fail("it has format {}, and this rocke reads format {}", version, kTuningFormat);
  if (record.contains("ranker")) return rankers.push_back(read_ranker(record));
  TunedProblem problem = read_problem(record);
  TunedProblem& held = problems[problem_key(problem)];
  if (problem.measured || !held.measured) held = std::move(problem);
}

TuningStore TuningStore::open(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory) return {};
  if (error) fail("cannot read the tuning store {}: {}.", in_quotes(path), error.message());
  if (size > kMaxStoreBytes)
    fail("the tuning store {} has {} bytes; the limit is {}.", in_quotes(path), size,
         kMaxStoreBytes);
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text)))
    fail("cannot read the tuning store {}.", in_quotes(path));
  return TuningStore(text);
}

const TunedProblem* TuningStore::find(const Call& call, const Machine& machine) const {
  if (problems.empty()) return nullptr;
  const auto found = problems.find(problem_key(call, machine.target.name, machine.compute_units));
  return found == problems.end() ? nullptr : &found->second;
}

const Ranker* TuningStore::ranker_for(const Call& call, const Target& target) const {
  const Ranker* best = nullptr;
  for (const Ranker& ranker : rankers) {
    if (ranker.op != call.operation().name || ranker.arch != target.name) continue;
    if ((!best || ranker.measured || !best->measured) && ranker.knows(call)) best = &ranker;
  }
  return best;
}

std::string tuning_store_path() {
  if (const auto path = environment("ROCKE_TUNING")) return *path == "none" ? "" : *path;
  const auto folder = user_folder("XDG_DATA_HOME", ".local/share");
  return folder ? *folder + "/tuning.jsonl" : "";
}

std::shared_ptr<const TuningStore> users_tuning() {
  UsersTuning& slot = users_slot();
  const std::scoped_lock lock(slot.mutex);
  if (slot.store) return slot.store;
  auto store = std::make_shared<TuningStore>();
  try {
    if (const std::string path = tuning_store_path(); !path.empty())
      *store = TuningStore::open(path);
  } catch (const ValueError& error) {
    store->notes.emplace_back(error.what());  // an op runs all the same
  }
  return slot.store = std::move(store);
}

void forget_users_tuning() {
  UsersTuning& slot = users_slot();
  const std::scoped_lock lock(slot.mutex);
  slot.store = nullptr;
}

}  // namespace rocke
