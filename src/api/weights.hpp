// The values of the inputs that a plan holds, and their form as safetensors.
#pragma once

#include "api/record.hpp"
#include "graph/dtype.hpp"
#include "graph/shape.hpp"

namespace spotweld::api {

struct Weight {
  DType dtype = DType::Float32;
  Shape shape;
  std::string bytes;  ///< Row-major.
};

/// By the names of the inputs.
using Weights = std::map<std::string, Weight, std::less<>>;

/// Checks that the bytes fill the shape.
Weight make_weight(std::string_view name, DType dtype, const Shape& shape, std::string_view bytes);

/// Checks that each weight is an input of its type and shape, and gives that input the weight's layout.
void lay_out_weights(std::vector<Record>& records, const Weights& weights);

/// Of the content, not of its arrangement in a file. Files hold it, so it must never change.
std::uint64_t checksum(const Weights& weights);

std::string to_safetensors(const Weights& weights);
/// Reads only these tensors. An error completes a sentence about the file.
Weights from_safetensors(std::string_view bytes, std::span<const std::string> names);

}  // namespace spotweld::api
