// Prints an image's five likeliest classes, by the model that export.py has written.   classify FOLDER IMAGE
// It runs on the CPU, so that it needs no CUDA toolkit. For a GPU, pass pointers from cudaMalloc and a stream.
#include <stb_image.h>
#include <stb_image_resize.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <spotweld/spotweld.hpp>
#include <stdexcept>

namespace {

constexpr int kChannels = 3;

/// The square in the middle of an image, as size x size x RGB from 0 to 1.
std::vector<float> read_image(const std::string& path, int size) {
  int width = 0;
  int height = 0;
  const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(stbi_load(path.c_str(), &width, &height, nullptr, kChannels),
                                                         stbi_image_free);
  if (!pixels) throw std::runtime_error(path + ": " + stbi_failure_reason());

  const int side = std::min(width, height);
  const stbi_uc* corner = pixels.get() + (std::ptrdiff_t{height - side} / 2 * width + (width - side) / 2) * kChannels;
  std::vector<stbi_uc> square(std::size_t{kChannels} * size * size);
  if (stbir_resize_uint8(corner, side, side, width * kChannels, square.data(), size, size, 0, kChannels) == 0)
    throw std::runtime_error(path + ": cannot resize it");
  std::vector<float> image(square.size());
  std::ranges::transform(square, image.begin(), [](float value) { return value / 255; });
  return image;
}

std::vector<std::string> read_classes(const std::filesystem::path& path, std::size_t count) {
  std::ifstream file(path);
  std::vector<std::string> classes(count);
  for (std::string& name : classes) std::getline(file, name);
  if (!file) throw std::runtime_error(path.string() + ": expected " + std::to_string(count) + " lines");
  return classes;
}

void classify(const std::filesystem::path& folder, const std::string& path) {
  const spotweld::Plan plan = spotweld::load(folder / "model.json", "cpu");
  const std::vector<float> image = read_image(path, static_cast<int>(plan.inputs().at(0).shape.at(2)));
  std::vector<float> logits(plan.outputs().at(0).shape.at(1));
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run({{"image", image.data()}, {"logits", logits.data()}}, workspace.data(), workspace.size());

  const std::vector<std::string> classes = read_classes(folder / "classes.txt", logits.size());
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater{}, [&](int i) { return logits[i]; });
  const auto weight = [best = logits[order[0]]](float logit) { return std::exp(logit - best); };
  const double total = std::transform_reduce(logits.begin(), logits.end(), 0.0, std::plus{}, weight);
  order.resize(std::min<std::size_t>(order.size(), 5));
  for (const int i : order)
    std::cout << std::fixed << std::setprecision(4) << weight(logits[i]) / total << ' ' << classes[i] << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::runtime_error("usage: classify FOLDER IMAGE");
    classify(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
