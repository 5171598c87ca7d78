// Mutates graph and plan files. Each must load or throw spotweld::Error; a small one that loads must also run.
// Build it and the library with -fsanitize=address,undefined.   fuzz_readers [files [seed]]
#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

#include "sample_graphs.hpp"

namespace {

using Random = std::mt19937_64;

/// Written anew for each case, so that after a crash it is the culprit.
constexpr const char* kPath = "fuzzed.json";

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

}  // namespace

int main(int argc, char** argv) {
  const int files = argc > 1 ? std::stoi(argv[1]) : 1000;
  Random random(argc > 2 ? std::stoull(argv[2]) : 0);
  const std::vector<std::string> corpus = make_corpus();
  int loaded = 0;
  int ran = 0;
  for (int i = 0; i < files; ++i) {
    std::string text = corpus[random() % corpus.size()];
    for (auto count = 1 + random() % 2; count > 0; --count) mutate(text, corpus[random() % corpus.size()], random);
    std::ofstream(kPath, std::ios::binary) << text;
    std::optional<spotweld::Plan> plan;
    try {
      plan = i % 2 == 0 ? spotweld::load(kPath, "cpu") : spotweld::Graph::load(kPath).compile("cpu");
    } catch (const spotweld::Error&) {
      continue;
    }
    ++loaded;
    ran += run_if_small(*plan) ? 1 : 0;
  }
  std::cout << files << " files: " << loaded << " loaded, " << ran << " ran\n";
  return ran > files / 50 && loaded < files ? 0 : 1;  // Or else it has tested little.
}
