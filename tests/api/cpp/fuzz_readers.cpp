// Mutates graph, plan and weights files. Each must load or throw spotweld::Error; a small one that loads must also run.
// Build it and the library with -fsanitize=address,undefined.   fuzz_readers [files [seed]]
#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

#include "sample_graphs.hpp"

namespace {

using Random = std::mt19937_64;

/// Written anew for each case, so that after a crash it is the culprit.
constexpr const char* kPath = "fuzzed.json";
constexpr const char* kWeightsPath = "fuzzed.safetensors";

std::string read(const char* path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

std::vector<std::string> make_corpus() {
  std::vector<std::string> corpus;
  for (const spotweld::Graph& graph : sample_graphs()) {
    graph.compile("cpu").save(kPath);
    std::string text = read(kPath);
    const std::string kernels = R"("kernels": [)";
    corpus.push_back(text);
    corpus.back().insert(
        text.find(kernels) + kernels.size(),
        R"({"name": "k", "source": "0", "registers": 8, "local_bytes": 0, "checksum": "5e159299f04d7e33",
                             "cubin": "f0VMRg=="})");
    // Without the checksum a mutation gets past the reader, to the ops and the planner.
    const std::size_t checksum = text.find(R"("checksum")");
    corpus.insert(corpus.end(), 4, text.erase(checksum, text.find('\n', checksum) - checksum));
  }
  return corpus;
}

/// A plan's file, and the two parts of its safetensors file.
struct Exported {
  std::string plan;
  std::string header;
  std::string data;
};

/// The sample graphs, with their last input tensors as weights. They have no checksum, or few would get to run.
std::vector<Exported> make_exported_corpus() {
  const std::map<std::string, std::string> types{
      {"bfloat16", "BF16"}, {"float16", "F16"}, {"float32", "F32"}, {"float64", "F64"}};
  std::vector<Exported> corpus;
  for (const spotweld::Graph& graph : sample_graphs()) {
    const spotweld::Plan plan = graph.compile("cpu");
    plan.save(kPath);
    const auto& x =
        *std::ranges::find(plan.inputs().rbegin(), plan.inputs().rend(), false, &spotweld::TensorInfo::is_scalar);
    std::ostringstream member;
    member << R"("weights": {"file": ")" << kWeightsPath << R"(", "inputs": [")" << x.name << R"("]}, )";
    std::ostringstream header;
    header << R"({"__metadata__": {"format": "pt"}, "other": {"dtype": "I16", "shape": [4], "data_offsets": [0, 8]}, ")"
           << x.name << R"(": {"dtype": ")" << types.at(x.dtype) << R"(", "shape": [)" << x.shape[0];
    for (std::size_t axis = 1; axis < x.shape.size(); ++axis) header << ", " << x.shape[axis];
    header << R"(], "data_offsets": [8, )" << 8 + x.bytes << "]}}";
    corpus.push_back({read(kPath).insert(1, member.str()), header.str(), std::string(8 + x.bytes, 1)});
  }
  return corpus;
}

/// The first run of `characters` from a random place on.
std::pair<std::size_t, std::size_t> find_token(const std::string& text, const char* characters, Random& random) {
  const std::size_t hit = std::min(text.find_first_of(characters, random() % (text.size() + 1)), text.size());
  const std::size_t begin = text.find_last_not_of(characters, hit) + 1;
  return {std::min(begin, hit), std::min(text.find_first_not_of(characters, hit), text.size()) - std::min(begin, hit)};
}

void mutate(std::string& text, const std::string& donor, Random& random) {
  constexpr std::array kNumbers{"-1",
                                "0.5",
                                "1e999",
                                "1048576",
                                "2147483648",
                                "1125899906842624",
                                "9223372036854775807",
                                "-9223372036854775808",
                                "18446744073709551615",
                                "1, 1",
                                "",
                                "null",
                                "[]",
                                "{}",
                                "\"\""};
  constexpr const char* kDigits = "0123456789";
  constexpr const char* kLetters = "abcdefghijklmnopqrstuvwxyz_0123456789";
  const std::size_t at = random() % (text.size() + 1);
  const auto [number, digits] = find_token(text, kDigits, random);
  const auto [word, letters] = find_token(text, kLetters, random);
  const auto [other, length] = find_token(donor, kLetters, random);
  switch (random() % 12) {
    case 0:
      text.replace(at, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      text.erase(at, random() % 2 == 0 ? random() % 40 : text.size());
      break;
    case 2:
      text.insert(at, donor, random() % donor.size(), random() % 120);
      break;
    case 3:
    case 4:
      text.replace(word, letters, donor, other, length);
      break;
    case 5:
    case 6:
    case 7:
      text.replace(number, digits, kNumbers.at(random() % kNumbers.size()));
      break;
    default:
      text.replace(number, digits, std::to_string(random() % 10));
  }
}

/// Each tensor has memory of exactly its size, so that the sanitizer sees any access outside it.
bool run_if_small(const spotweld::Plan& plan) {
  constexpr std::size_t kLimit = 1 << 14;
  const std::string printed = (std::ostringstream() << plan).str();
  std::size_t digits = 0;
  for (const char c : printed) {
    digits = c >= '0' && c <= '9' ? digits + 1 : 0;
    if (digits > 6) return false;  // Bytes or flops in the millions.
  }
  std::vector<std::vector<std::byte>> memory;
  spotweld::Arguments arguments;
  for (const auto* tensors : {&plan.inputs(), &plan.outputs()}) {
    for (const spotweld::TensorInfo& x : *tensors) {
      if (x.bytes > kLimit) return false;
      arguments[x.name] = 1;
      if (!x.is_scalar) arguments[x.name] = memory.emplace_back(x.bytes, std::byte{1}).data();
    }
  }
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(arguments, workspace.data(), workspace.size());
  return true;
}

/// `load` writes a mutated file and reads it. Returns whether enough of them did and did not load, and ran.
template <class Load>
bool fuzz(const char* kind, int files, Load load) {
  int loaded = 0;
  int ran = 0;
  for (int i = 0; i < files; ++i) {
    std::optional<spotweld::Plan> plan;
    try {
      plan = load(i);
    } catch (const spotweld::Error&) {
      continue;
    }
    ++loaded;
    ran += run_if_small(*plan) ? 1 : 0;
  }
  std::cout << files << ' ' << kind << ": " << loaded << " loaded, " << ran << " ran\n";
  return ran > files / 50 && loaded < files;
}

}  // namespace

int main(int argc, char** argv) {
  const int files = argc > 1 ? std::stoi(argv[1]) : 1000;
  Random random(argc > 2 ? std::stoull(argv[2]) : 0);
  const auto pick = [&](const auto& corpus) -> const auto& { return corpus[random() % corpus.size()]; };

  const std::vector<std::string> corpus = make_corpus();
  const bool has_tested_plans = fuzz("graphs and plans", files, [&](int i) {
    std::string text = pick(corpus);
    for (auto count = 1 + random() % 2; count > 0; --count) mutate(text, pick(corpus), random);
    std::ofstream(kPath, std::ios::binary) << text;
    return i % 2 == 0 ? spotweld::load(kPath, "cpu") : spotweld::Graph::load(kPath).compile("cpu");
  });

  const std::vector<Exported> exported = make_exported_corpus();
  const bool has_tested_weights = fuzz("plans with weights", files / 5, [&](int i) {
    auto [plan, header, data] = pick(exported);
    if (i % 4 == 0) mutate(plan, pick(exported).plan, random);
    if (i % 2 == 1) mutate(header, pick(exported).header, random);
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
    std::string weights = std::string(length.begin(), length.end()).append(header).append(data);
    if (i % 8 == 2) weights[random() % length.size()] = static_cast<char>(random());
    if (i % 8 == 6) mutate(weights, pick(exported).header, random);
    std::ofstream(kPath, std::ios::binary) << plan;
    std::ofstream(kWeightsPath, std::ios::binary) << weights;
    return spotweld::load(kPath, "cpu");
  });
  return has_tested_plans && has_tested_weights ? 0 : 1;
}
